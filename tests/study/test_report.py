"""The results table, and the report in a real browser."""

import csv
import io
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
from tables_of_results import results, scored

from trajkern import study
from trajkern.cli import main
from trajkern.errors import StudyError
from trajkern.io.tables import original, write_csv
from trajkern.study.report import figures
from trajkern.study.report.results import write_results

HOSTILE = {
    "m0": "<img src=x onerror=alert(1)>",
    "m1": "=1+1",
    "m2": "$\\nope$ 模型",
    "d4": "</td><script>alert(2)</script>",
}
HOSTILE |= {"m3": "NA", "odd": "_{{ 7 * 7 }}"}
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def saved(table, path):
    write_results(path, table)
    return path


def test_names_survive_the_table_and_are_no_formulas(tmp_path):
    table = results().replace(HOSTILE)
    path = saved(table, tmp_path / "results.csv")
    assert not any(line.startswith("=") for line in path.read_text("utf-8").splitlines())
    pd.testing.assert_frame_equal(study.read_results(path), table, check_dtype=False, check_exact=True)


def test_a_spreadsheets_copy_reads_the_same(tmp_path):
    results().to_csv(
        tmp_path / "a.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n\r\n"
    )
    pd.testing.assert_frame_equal(study.read_results(tmp_path / "a.csv"), results(), check_dtype=False)


@pytest.mark.parametrize(
    ("encoding", "header", "rows"),
    [
        (
            "utf-8-sig",
            "model\tdetector\tdataset\tcategory\tauroc",
            ["é\tknn\ta\tnear\t91,5", "\t\t\t\t", "é\tknn\tb\tfar\t7"],
        ),
        (
            "utf-8",
            "Model, Detector, Dataset, Category , AUROC",
            ['"é", "knn", a, near, 91.5%', "e\u0301 , knn, b, far, 7 %"],
        ),
        ("utf-8", "model;detector;dataset;category;auroc;", ["é;knn;a;near;91,5;", "é;knn;b;far;7;"]),
    ],
)
def test_a_table_as_people_type_and_export_it(tmp_path, encoding, header, rows):
    (tmp_path / "a.csv").write_bytes("\r\n".join(["", header, *rows]).encode(encoding))
    expected = [["é", "knn", "a", "near", 91.5], ["é", "knn", "b", "far", 7]]
    assert study.read_results(tmp_path / "a.csv").iloc[:, :5].to_numpy().tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model,detector,dataset,category,auroc\né,knn,a,near,90".encode("cp1252"), "save it as UTF-8"),
        (b"My results\nmodel,detector,dataset,category,auroc\n", "its first line must name the columns"),
        (b"model,detector,dataset,category,auroc,ece\nnet,knn,a,near,90,5,\n", "end in a separator"),
    ],
)
def test_a_table_that_cannot_be_read_gets_the_cause(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(StudyError, match=message):
        study.read_results(tmp_path / "a.csv")


def test_no_cell_is_a_formula_wherever_a_spreadsheet_splits_the_line(tmp_path):
    names = ["".join(each) for each in product("=-;'\" \t\na", repeat=4)]
    write_csv(tmp_path / "a.csv", ["=name", "path", "again"], ([name, Path(name), name] for name in names))
    text = (tmp_path / "a.csv").read_text("utf-8")
    for separator in ",;\t":
        rows = list(csv.reader(io.StringIO(text), delimiter=separator))
        assert not [cell for row in rows for cell in row if cell.lstrip(' "').startswith(("=", "-"))]
    assert [original(row[0]) for row in csv.reader(io.StringIO(text))] == ["=name", *names]


def test_tables_of_the_same_splits_are_merged(tmp_path):
    table = results()
    assert len(study.read_results(saved(table[:120], tmp_path / "a"), saved(table[80:], tmp_path / "b"))) == len(table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.assign(id_split="id-1"), "different ID or validation splits"),
        (lambda table: table.replace({"ood_split": {"s3": "other"}}), "on s3 come from different splits"),
        (lambda table: table.drop(columns="id_split"), "only if each has id_split"),
        (lambda table: table.assign(model="m0").drop_duplicates(["detector", "dataset"]), "two different results"),
        (lambda table: table.drop(columns="auroc"), "no column auroc"),
        (lambda table: table.assign(auroc="high"), "row 1 of .*auroc must be a percentage, not 'high'"),
        (lambda table: table[:0], "has no results"),
    ],
)
def test_what_is_refused(tmp_path, change, message):
    with pytest.raises(StudyError, match=message):
        study.read_results(saved(results()[:80], tmp_path / "a"), saved(change(results()[80:]), tmp_path / "b"))


def test_seeds_may_differ_in_their_splits_only_within_a_study():
    first, second, third = (results(seed=n).assign(seed=n, id_split=f"id-{n}") for n in range(3))
    assert len(study.merge([pd.concat([first, second]), pd.concat([second, third])])) == 3 * len(first)
    assert len(study.merge([first, first.assign(seed=1)])) == 2 * len(first)  # equal AUROCs are still two seeds
    with pytest.raises(StudyError, match="if only their seeds differ"):
        study.merge([first, second])


def test_a_table_cut_anywhere_in_a_row_is_refused_with_the_line(tmp_path):
    table = results(1, 1, 3).assign(settings='{"k": 1, "p": 2}', seed=0)
    whole = saved(table, path := tmp_path / "results.csv").read_bytes()
    for end in range(whole.rindex(b"m0") + 1, whole.rindex(b",") + 1):
        path.write_bytes(whole[:end])
        with pytest.raises(StudyError, match=r"line 4 of .* cut short"):
            study.read_results(path)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\n  ", ""])
def test_rows_may_omit_their_trailing_empty_cells(tmp_path, caplog, ending):
    rows = [
        "model,detector,dataset,category,auroc,fpr95",
        "net,knn,a,far,28.5",
        "net,vim,a,far,70,9",
        "net,she,a,far,61",
    ]
    (tmp_path / "a.csv").write_bytes(("\n".join(rows) + ending).encode())
    table = study.read_results(tmp_path / "a.csv")
    assert (list(table["auroc"]), list(table["fpr95"].fillna(-1))) == ([28.5, 70, 61], [-1, 9, -1])
    assert ("line 4 of" in caplog.text) == (not ending)


@pytest.mark.parametrize("rows", ["net,knn,a,far,2", "net,vim,a,far,70.25\nnet,knn,a,far,2"])
def test_a_last_auroc_of_one_digit_is_refused_until_its_line_ends(tmp_path, rows):
    (path := tmp_path / "a.csv").write_text(text := f"model,detector,dataset,category,auroc\n{rows}")
    with pytest.raises(StudyError, match=r"line [23] of .* cut short"):
        study.read_results(path)
    path.write_text(f"{text}\n")
    assert study.read_results(path)["auroc"].iloc[-1] == 2


def test_a_last_number_that_may_be_cut_gets_a_warning(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("model,detector,dataset,category,auroc\nnet,knn,a,far,28.3")
    assert len(study.read_results(tmp_path / "a.csv")) == 1
    assert "line 2 of" in caplog.text


def test_one_row_of_the_five_columns_is_enough(tmp_path):
    (tmp_path / "results.csv").write_text("model,detector,dataset,category,auroc\nnet,knn,cats,near,91.5\n")
    assert main(["report", str(tmp_path)]) == 0
    assert "<strong>knn</strong>" in (tmp_path / "report.html").read_text("utf-8")


def test_what_too_few_models_cannot_carry_is_left_out(tmp_path):
    study.write_report(results(2, 3).drop_duplicates(["model", "detector", "category"]), tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    for sentence in ("diagram are left out", "F and p are left out", "AUROC are left out", "cannot show whether"):
        assert sentence in page
    assert not [word for word in ("χ²", "Spearman", "<strong>", 'class="leader"') if word in page]


def test_a_table_in_which_no_two_rows_can_be_compared(tmp_path):
    rows = [(f"m{n}", f"d{n}", f"s{n}", "far", 50 + n / 5) for n in range(200)]
    write_csv(tmp_path / "a.csv", ["model", "detector", "dataset", "category", "auroc"], rows)
    assert main(["report", str(tmp_path / "a.csv")]) == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert ("and 189 more" in page, page.count("<img")) == (True, 0)


def test_the_diagram_joins_the_ranks_within_the_critical_difference():
    axes = figures.critical_difference(pd.Series([1.2, 1.8, 2.6, 4.4, 5.0], list("abcde")), 1).axes[0]
    bars = [list(line.get_xdata()) for line in axes.lines if len(line.get_xdata()) == 2]
    assert bars == [[1.2, 1.8], [1.8, 2.6], [4.4, 5.0]]


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """A folder with the report of three seeds, and its results."""
    folder = tmp_path_factory.mktemp("tables")
    table = scored(folder, {"good": 3, "[*50% & $x_1^2$ #{a}\\b~ é λ 模 <a|b>\n--": 0.5}, seeds=3, seed_deviation=0.05)
    cost = {"model": "m0", "detector": "good", "extra_ms": 1.0, "forward_ms": 8.0, "size_bytes": 2_500_000}
    record = {"name": "", "study": {}, "versions": {}, "splits": [], "models": {}, "failures": [], "seeds": [0, 1, 2]}
    study.write_report(table, folder / "a.html", record | {"costs": [cost | {"score_ms": n} for n in (0.1, 0.2, 0.6)]})
    return folder, table


def test_the_markdown_is_in_openoods_layout(tables):
    folder, table = tables
    lines = (folder / "a-tables.md").read_text("utf-8").splitlines()
    header, _, good, other = (line[2:-2].split(" | ") for line in lines[2:6])
    assert header == [
        *("Detector", "Near-OOD: s0", "Near-OOD: s1", "Near-OOD: Mean", "Far-OOD: s2", "All sets"),
        *("ID accuracy", "Time, ms", "Size, MB"),
    ]
    near = table.query("detector == 'good' and category == 'near'").groupby("seed")["auroc"].mean()
    assert (good[3], good[-2:]) == (f"**{near.mean():.2f}** ± {near.std():.2f}", ["1.3", "2.5"])
    assert other[0] == r"\[\*50% \& \$x\_1^2\$ #{a}\\b\~ é λ 模 \<a\|b\> --"
    assert ("**" not in "".join(other), other[-2:]) == (True, ["", ""])


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and poppler")
def test_the_latex_compiles(tables):
    folder, table = tables
    subprocess.run(["pdflatex", "-interaction=nonstopmode", "a-tables.tex"], cwd=folder, check=True)
    text = subprocess.check_output(["pdftotext", "a-tables.pdf", "-"], cwd=folder, text=True)
    assert f"{table[table['detector'] == 'good']['auroc'].mean():.2f}" in text
    assert all(part in text for part in ("[*50% &", "#{a}\\b", "(U+6A21)", "<a|b>", "Table 3"))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    distances = {"d0": 1, "d1": 1.2, "d2": -1.9, "d3": 0.8, "d4": 3}
    table = scored(tmp_path, distances, models=5, datasets=2).replace(HOSTILE)
    assert main(["report", str(saved(table[2:], tmp_path / "results.csv")), "--out", str(tmp_path / "away")]) == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page(offline=True)
        events = []
        for event in ("dialog", "pageerror", "console", "request"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(address := (tmp_path / "away/report.html").as_uri())

        assert page.locator("h2").first.inner_text() == "The answer"
        assert page.locator("#answer strong").inner_text() == HOSTILE["d4"]
        assert page.locator("#answer td:first-child").all_inner_texts()[:4] == [HOSTILE[f"m{i}"] for i in range(4)]
        assert "leave out the detector d0" in page.locator("#answer").inner_text()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == 7 * [True]
        assert "Friedman" in page.locator("#ranks").inner_text()
        assert page.locator(".openood").first.locator("tr:has(.leader) td").first.inner_text() == HOSTILE["d4"]

        detectors = page.locator("table", has_text="AUPR-in")
        for descending in (False, True):
            detectors.get_by_role("button", name="AUROC").click()
            values = [float(text) for text in detectors.locator("td:nth-child(2)").all_inner_texts()]
            assert values == sorted(values, reverse=descending)  # 9.5 would come last as text
        assert events == [address]


def test_a_caption_names_the_sets_that_each_seed_draws_anew(tmp_path):
    rows = [("photos", seed, "same") for seed in (0, 1)] + [("noise", seed, f"drawn{seed}") for seed in (0, 1)]
    table = pd.DataFrame(rows, columns=["dataset", "seed", "ood_split"])
    study.write_report(table.assign(model="net", detector="knn", category="far", auroc=80.0), tmp_path / "a.html")
    assert "same test images, except that each seed draws noise anew." in (tmp_path / "a-tables.md").read_text("utf-8")


def test_shares_of_variance_are_not_shown_where_one_effect_is_left(tmp_path):
    table = results(1, 3).drop_duplicates(["detector", "category"])
    study.write_report(table[table["category"].isin(table["category"].unique()[:2])], tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert ("ANOVA of AUROC" in page, "each OOD category left out" in page) == (True, False)
