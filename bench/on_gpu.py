"""Builds, tests, sanitises and times the CUDA kernels on this machine's GPU, with no download.

FOLDER gets table.md, results.json and four logs, all written as the results come. Each step may use its share of the
time that is left. One that fails or runs out of time fails the run, but only a failed build stops it.
"""

import argparse
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpu_steps import ROOT, STEPS, Step
from results import Results

EMULATOR = ROOT / "build" / "emulator"
# How long a step that is out of time has to print its summary before it is killed.
GRACE_SECONDS = 3
SANITIZER = (
    *("compute-sanitizer", "--error-exitcode", "1", "--kernel-name", "kns=trajkern"),
    *("--report-api-errors", "no"),  # torch and the tests make CUDA calls that are meant to fail
)
# Each tensor, and each part of a workspace, is then an allocation of its own, so that an overrun shows.
SEPARATE_ALLOCATIONS = ("PYTORCH_NO_CUDA_MEMORY_CACHING=1", "TRAJKERN_CUDA_GUARD_ZONES=1")
REHEARSAL = [
    "# REHEARSAL: no GPU was used",
    "",
    "The kernels ran on the host emulator, at tiny sizes and without compute-sanitizer. No time here is a GPU's.",
]


def parse(arguments: list[str]) -> argparse.Namespace:
    listing = "steps, in order:\n" + "\n".join(f"  {step.name:<10} {step.purpose}" for step in STEPS)
    parser = argparse.ArgumentParser(
        "bench/on_gpu.sh", description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, default=Path("gpu-results"), metavar="FOLDER")
    parser.add_argument("--rehearse", action="store_true", help="run all that can run, tiny, on the emulator")
    parser.add_argument("--only", type=step_names, metavar="STEP,...", help="run only these, after build and info")
    parser.add_argument("--skip", type=step_names, default=[], metavar="STEP,...", help="leave these out")
    parser.add_argument("--minutes", type=minutes, help="the limit for the whole run (default: 9.5, or 20 to rehearse)")
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="NAME=1,2",
        help="the values to try for a constant of ops/*/cuda.py",
    )
    options = parser.parse_args(arguments)
    options.folder = options.folder.resolve()
    # A rehearsal takes a few minutes, and its limits are only there to end a step that hangs.
    options.minutes = options.minutes or (20 if options.rehearse else 9.5)
    return options


def step_names(text: str) -> list[str]:
    known = [step.name for step in STEPS]
    if unknown := [name for name in text.split(",") if name not in known]:
        raise argparse.ArgumentTypeError(f"there is no step {unknown[0]!r}; choose from {', '.join(known)}")
    return text.split(",")


def minutes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text}")
    return float(text)


def chosen_steps(options: argparse.Namespace) -> list[Step]:
    wanted = [step for step in STEPS if options.only is None or step.name in ("build", "info", *options.only)]
    return [step for step in wanted if step.name not in options.skip]


def command_of(step: Step, options: argparse.Namespace) -> list[str]:
    if step.name == "build":
        emulator = f"import pathlib, stand_in; stand_in.build_emulator(pathlib.Path({str(EMULATOR)!r}))"
        return [sys.executable, *(["-c", emulator] if options.rehearse else ["bench/gpu_build.py"])]
    python = [sys.executable, *(["-m", "stand_in", "--emulator", str(EMULATOR)] if options.rehearse else [])]
    if step.name == "info":
        return [*python, "-m", "trajkern", "info"]
    files = dict.fromkeys(str(path.relative_to(ROOT)) for pattern in step.files for path in sorted(ROOT.glob(pattern)))
    keywords = " and ".join(f"({part})" for part in (step.keywords, options.rehearse and step.rehearsed) if part)
    # With -v, the log of a step that is killed still names each test that failed, and the one that hung.
    command = [*python, "-m", "pytest", "-v", "-rfEs", "--tb=short", "-p", "no:benchmark"]
    command += [*files, "-m", step.marks, "-k", keywords]
    if step.log == "benchmarks":
        command += [f"--results={options.folder / 'results.json'}", f"--table={options.folder / 'table.md'}"]
        return command + ["--tiny"] * options.rehearse + [f"--sweep={values}" for values in options.sweep]
    command += ["--backend", "cuda"]
    if step.log == "sanitizer":
        return [
            "env",
            *SEPARATE_ALLOCATIONS,
            *(() if options.rehearse else (*SANITIZER, "--tool", step.name)),
            *command,
        ]
    return command


def run_within(limit: float, command: list[str], log: Path) -> tuple[str, str]:
    """Appends the command's output to `log` as it comes, and returns the outcome and that output."""
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "TRAJKERN_BACKEND": "cuda"}
    with log.open("ab", buffering=0) as file:
        file.write(f"\n$ {shlex.join(command)}\n".encode())
        first_byte, start = file.tell(), time.monotonic()
        # `timeout` signals the command's own children too, such as compilers.
        limited = ["timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}", f"{limit:.3f}", *command]
        with subprocess.Popen(
            limited, cwd=ROOT, env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        ) as process:
            try:
                code = process.wait()
            finally:
                process.terminate()
    outcome = "passed" if code == 0 else "OUT OF TIME" if time.monotonic() - start >= limit else "FAILED"
    return outcome, log.read_bytes()[first_byte:].decode(errors="replace")


def summary_of(output: str) -> str:
    """Returns the counts of pytest's verdicts, which it prints one by one even if it does not finish."""
    verdicts = re.findall(r" (PASSED|FAILED|ERROR|SKIPPED)\b.*\[ *\d+%\]$", output, re.MULTILINE)
    return ", ".join(f"{verdicts.count(verdict)} {verdict.lower()}" for verdict in dict.fromkeys(verdicts))


class Report:
    """The results in the folder, which the benchmarks add to while a step runs."""

    def __init__(self, folder: Path, steps: list[Step], is_rehearsal: bool) -> None:
        self._json, self.table = folder / "results.json", folder / "table.md"
        folder.mkdir(parents=True, exist_ok=True)
        for step in STEPS:
            (folder / f"{step.log}.log").unlink(missing_ok=True)
        Results(heading=REHEARSAL if is_rehearsal else ["# trajkern on a GPU"]).save(self._json, self.table)
        for step in steps:
            self.set_outcome(step, "not reached")

    def set_outcome(self, step: Step, outcome: str, tests: str = "", seconds: str = "") -> None:
        results = Results.load(self._json)
        results.add_row("Steps", {"Step": step.name, "Outcome": outcome, "Tests": tests, "Seconds": seconds})
        results.save(self._json, self.table)

    def describe_machine(self, info: str) -> None:
        results = Results.load(self._json)
        lines = re.findall(r"^(trajkern|Python|torch|Threads|CUDA back end.*?)  +(.*)$", info, re.MULTILINE)
        results.heading += ["", *(f"- {name}: {value}" for name, value in lines)]
        results.save(self._json, self.table)


def run_steps(steps: list[Step], options: argparse.Namespace, report: Report) -> bool:
    """Returns whether every step that could run passed."""
    deadline, passed = time.monotonic() + 60 * options.minutes, True
    for step in steps:
        if options.rehearse and step.rehearsed is None:
            report.set_outcome(step, "needs a GPU")
    steps = [step for step in steps if not options.rehearse or step.rehearsed is not None]
    for place, step in enumerate(steps):
        start, log = time.monotonic(), options.folder / f"{step.log}.log"
        share = step.share / sum(later.share for later in steps[place:])
        if step.name == "build":  # nothing runs without it
            share = max(share, 0.5)
        if (limit := share * (deadline - start - GRACE_SECONDS)) < 0.01:
            return False
        report.set_outcome(step, "started, and did not finish")
        outcome, output = run_within(limit, command_of(step, options), log)
        seconds = f"{time.monotonic() - start:.0f} of {limit:.0f}"
        tests = summary_of(output)
        if outcome == "passed" and re.fullmatch(r"\d+ skipped", tests):
            outcome = "skipped"
        report.set_outcome(step, outcome, tests, seconds)
        print(f"{step.name}: {outcome} after {seconds} s", flush=True)
        if step.name == "info":
            report.describe_machine(output)
        if outcome not in ("passed", "skipped"):
            passed = False
            print(*(line[:200] for line in output.splitlines()[-12:]), f"See {log}", sep="\n", flush=True)
            if step.name == "build":
                break
    return passed


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    steps = chosen_steps(options)
    report = Report(options.folder, steps, options.rehearse)
    passed = run_steps(steps, options, report)
    print(f"\n{report.table.read_text(encoding='utf-8')}\n{'Passed' if passed else 'FAILED'}: see {report.table}")
    return 0 if passed else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running step is stopped too
    sys.exit(main(sys.argv[1:]))
