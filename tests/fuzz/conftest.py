"""Quick and seeded by default. TRAJKERN_FUZZ=long, or --hypothesis-profile=long, runs far more, with fresh seeds.

It must not import trajkern at the top, since --cpu-build has to come first.
"""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings

# No shrinking: under a sanitizer it takes minutes for each failure, and a seed has no simpler form.
_COMMON = {
    "phases": [Phase.explicit, Phase.generate],
    "deadline": None,
    "database": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=30, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=1000, derandomize=False, print_blob=True, **_COMMON)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A test takes the profile that is loaded when it is defined, and other folders must not inherit this one."""
    before = settings.get_current_profile_name()
    if not collector.config.getoption("hypothesis_profile"):
        settings.load_profile(os.environ.get("TRAJKERN_FUZZ") or "quick")
    try:
        return (yield)
    finally:
        settings.load_profile(before)


@pytest.fixture(scope="session", autouse=True)
def _report_the_extension(record_testsuite_property):
    from trajkern.ops import cpu

    record_testsuite_property("extension", cpu._cpu.__file__)
