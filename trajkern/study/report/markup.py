"""Writes the tables of a report as Markdown and as LaTeX."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from trajkern.study.report.tables import Cell, Table

_ROWS_ON_A_PAGE = 56
_PREAMBLE = r"""% To use a table in a paper, copy it, and load booktabs and graphicx.
\documentclass{article}
\usepackage[a4paper,margin=15mm]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}"""
_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon varphi chi "
    "psi omega"
)
_LATEX = {
    **{each: f"\\{each}" for each in "#$%&_{}"},
    **{each: f"{{{each}}}" for each in "[*`'"},  # after a line break or another mark, these would be read with it
    **{each: f"$\\{name}$" for each, name in zip("αβγδεζηθικλμνξπρστυφχψω", _GREEK.split(), strict=True)},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': r"\texttt{\char34}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "×": r"$\times$"},
    **{each: each for each in "ßæÆøØœŒłŁ–—°µ"},
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def markdown(tables: Sequence[Table]) -> str:
    return "\n".join(line for table in tables for line in _markdown_lines(table))


def latex(tables: Sequence[Table]) -> str:
    """Returns a whole document, in which a long table is split into several."""
    lines = [_PREAMBLE]
    for _, of_a_model in groupby(tables, lambda table: table.model):
        for table in of_a_model:
            names = list(table.rows)
            for start in range(0, len(names), _ROWS_ON_A_PAGE):
                lines += _latex_lines(table, names[start : start + _ROWS_ON_A_PAGE], continued=start > 0)
        lines.append(r"\clearpage")  # LaTeX holds only so many tables that wait for a place
    return "\n".join([*lines, "", r"\end{document}", ""])


def _markdown_lines(table: Table) -> Iterator[str]:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    yield f"**{_markdown_text(table.model)}**: {_markdown_text(table.caption)}\n"
    names = (f"{column.group}: {column.name}" if column.group else column.name for column in table.columns)
    yield line(["Detector", *map(_markdown_text, names)])
    yield line(["---", *["---:"] * len(table.columns)])
    for name, cells in table.rows.items():
        yield line([_markdown_text(name), *map(_markdown_cell, cells)])
    yield ""


def _markdown_cell(cell: Cell) -> str:
    text = f"**{cell.text}**" if cell.bold and cell.text else _markdown_text(cell.text)
    return f"{text} ± {cell.deviation}" if cell.deviation else text


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(str(text).split()))


def _latex_lines(table: Table, names: list[str], *, continued: bool) -> Iterator[str]:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    yield "\n" + r"\begin{table}[!ht]\centering\small\setlength{\tabcolsep}{3pt}"
    yield rf"\caption{{{_latex_text(table.model)}{', continued' * continued}: {_latex_text(table.caption)}}}\smallskip"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}\toprule"
    yield line(["", *(rf"\multicolumn{{{count}}}{{c}}{{{_latex_text(name)}}}" for name, count in table.groups)])
    first = 2
    for name, count in table.groups:
        if name:
            yield rf"\cmidrule(lr){{{first}-{first + count - 1}}}"
        first += count
    yield line(["Detector", *(_latex_text(column.name) for column in table.columns)]) + r" \midrule"
    for name in names:
        yield line([_latex_text(name), *map(_latex_cell, table.rows[name])])
    yield r"\bottomrule\end{tabular}}"
    yield r"\end{table}"


def _latex_cell(cell: Cell) -> str:
    text = rf"\textbf{{{cell.text}}}" if cell.bold else _latex_text(cell.text)
    return rf"{text}{{\tiny$\pm${cell.deviation}}}" if cell.deviation else text or "--"


def _latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(map(_latex_character, " ".join(str(text).split()))))


def _latex_character(character: str) -> str:
    """Writes a character that pdfLaTeX's own fonts lack as its code point, so that the file always compiles."""
    if character in _LATEX or (character.isascii() and character.isprintable()):
        return _LATEX.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"(U+{ord(character):04X})"
