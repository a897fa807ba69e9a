"""How bench/on_gpu.sh orders, limits and reports its steps. Short programs take the place of the real ones."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[1] / "bench"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module("on_gpu")


@pytest.fixture
def run(script, monkeypatch, tmp_path):
    """Runs the script with shell commands for some steps, and `true` for the rest. Returns the status and outcomes."""

    def run_with(*arguments, **commands):
        monkeypatch.setattr(script, "command_of", lambda step, _: ["sh", "-c", commands.get(step.name, "true")])
        status = script.main([str(tmp_path), *arguments])
        return status, outcomes_in(tmp_path / "table.md")

    return run_with


def outcomes_in(table):
    rows = table.read_text(encoding="utf-8").split("## Steps\n\n")[1].split("\n\n")[0].splitlines()[2:]
    return {cells[1].strip(): cells[2].strip() for cells in (row.split("|") for row in rows)}


def test_small_tests_and_first_timings_come_first_and_few_files_are_left(run, tmp_path):
    status, outcomes = run(info="echo 'CUDA back end 0 (Some GPU)  cuda'")
    assert (status, set(outcomes.values())) == (0, {"passed"})
    assert list(outcomes)[:5] == ["build", "info", "kernels", "timings", "scorer"]
    assert len(list(tmp_path.iterdir())) == 6
    table = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert "- CUDA back end 0 (Some GPU): cuda" in table
    assert "REHEARSAL" not in table


def test_a_failure_fails_the_run_but_only_the_builds_stops_it(run, tmp_path):
    status, outcomes = run(kernels="echo 'test_a FAILED [ 50%]'; echo 'test_b PASSED [100%]'; false")
    assert (status, outcomes["kernels"], outcomes["large"]) == (1, "FAILED", "passed")
    assert "1 failed, 1 passed" in (tmp_path / "table.md").read_text(encoding="utf-8")
    assert "test_a FAILED" in (tmp_path / "tests.log").read_text()
    status, outcomes = run(build="false")
    assert (status, outcomes.pop("build"), set(outcomes.values())) == (1, "FAILED", {"not reached"})


def test_a_step_whose_tests_all_skip_is_not_said_to_pass(run):
    status, outcomes = run("--only=cifar", cifar="echo 'test_a SKIPPED (no data) [100%]'")
    assert (status, outcomes["cifar"]) == (0, "skipped")


def test_a_step_that_hangs_is_killed_and_leaves_time_for_the_next(run, script, monkeypatch):
    monkeypatch.setattr(script, "GRACE_SECONDS", 0.1)
    status, outcomes = run("--only=info,peers", "--skip=build", "--minutes=0.06", info="trap '' INT; sleep 60")
    assert (status, outcomes) == (1, {"info": "OUT OF TIME", "peers": "passed"})


def test_the_table_is_there_while_a_step_runs(run, tmp_path):
    run("--only=timings,large", timings=f"cp {tmp_path}/table.md {tmp_path}/seen.md")
    assert outcomes_in(tmp_path / "seen.md") == {
        "build": "passed",
        "info": "passed",
        "timings": "started, and did not finish",
        "large": "not reached",
    }


def test_a_rehearsal_says_so_and_names_what_it_left_out(run, tmp_path):
    status, outcomes = run("--rehearse")
    assert (status, outcomes["scorer"], outcomes["racecheck"]) == (0, "passed", "needs a GPU")
    assert (tmp_path / "table.md").read_text(encoding="utf-8").startswith("# REHEARSAL")


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_the_sanitizer_ignores_api_errors_and_has_guard_zones(script, tool):
    (step,) = (step for step in script.STEPS if step.name == tool)
    command = " ".join(script.command_of(step, script.parse([])))
    for part in ("TRAJKERN_CUDA_GUARD_ZONES=1 compute-sanitizer", "--report-api-errors no", f"--tool {tool}"):
        assert part in command


def test_every_pattern_names_a_file(script):
    assert [pattern for step in script.STEPS for pattern in step.files if not any(BENCH.parent.glob(pattern))] == []


@pytest.mark.parametrize(
    ("argument", "message"), [("--only=speed", "no step 'speed'; choose from build,"), ("--minutes=0", "positive")]
)
def test_bad_arguments(script, capsys, argument, message):
    with pytest.raises(SystemExit):
        script.parse([argument])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_whole_rehearsal(tmp_path):
    command = [BENCH / "on_gpu.sh", "--rehearse", "results"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, check=True)
    table = (tmp_path / "results" / "table.md").read_text(encoding="utf-8")
    for part in ("| kNN, ", "one all-zero", "| `Scorer` on a narrowed ResNet-50", "batch 256", "`SEGMENT_GROWTH`"):
        assert part in table
