"""Measures many detectors on many models and OOD sets, and reports on the results.

`config` reads and checks a study, `running` does its work, and `report` and `statistics` present what it found.
"""

from trajkern import _compat
from trajkern.core.optional import import_optional

for _package in ("pydantic", "pandas", "matplotlib"):
    import_optional(_package, "'trajkern[study]'")

from trajkern.study import statistics  # noqa: E402
from trajkern.study.report.comparison import Comparison, compare_detectors  # noqa: E402
from trajkern.study.report.page import best_detectors, write_report  # noqa: E402
from trajkern.study.report.results import merge, read_results  # noqa: E402
from trajkern.study.report.summary import summarise  # noqa: E402
from trajkern.study.running.main import Outcome, dry_run, run  # noqa: E402

__all__ = [
    "Comparison",
    "Outcome",
    "best_detectors",
    "compare_detectors",
    "dry_run",
    "merge",
    "read_results",
    "run",
    "statistics",
    "summarise",
    "write_report",
]

_compat.install(study=True)
