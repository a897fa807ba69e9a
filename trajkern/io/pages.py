"""Writes an HTML page from a template, with every value escaped."""

from collections.abc import Callable, Mapping
from importlib.resources import files
from typing import Any

from trajkern.io.atomic import FilePath, replacing


def write_page(
    path: FilePath, package: str, variables: Mapping[str, Any], filters: Mapping[str, Callable[..., Any]]
) -> None:
    """Fills in the `report.html` of `package`, and replaces `path` with it once it is complete."""
    import jinja2  # only the commands that write a page pay for the import

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(filters)
    page = environment.from_string(files(package).joinpath("report.html").read_text("utf-8")).render(variables)
    with replacing(path) as draft:
        draft.write_text(page, "utf-8", "backslashreplace")
