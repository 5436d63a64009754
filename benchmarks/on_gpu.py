"""Half an hour on a real GPU, as three commands of at most eight minutes. They need no `make` and no network.

    python benchmarks/on_gpu.py tests              # tests/gpu on twelve workers
    python benchmarks/on_gpu.py speed              # benchmarks/gpu.py: GRPO and SFT first, and then their peers
    python benchmarks/on_gpu.py again [TEST ...]   # the tests that failed, a profiled step, and 30 steps of GRPO

Each leaves its tables in the folder `--out`, as Markdown that can go into the docs as it is. They need torch,
transformers, peft, pytest, pytest-xdist and pytest-timeout. Tests and peers that need another package are skipped.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "src"), str(ROOT)]  # so that treadle need not be installed
os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path[:2], *filter(None, [os.environ.get("PYTHONPATH")])])
os.environ["PYTHONUNBUFFERED"] = "1"

import torch  # noqa: E402

from benchmarks import gpu  # noqa: E402

SECONDS = 480  # for one command
TEST_SECONDS = 240  # for one test
PROFILED_KERNELS = 15
WATCHED_STEPS = 30


def run_tests(names, workers, seconds, report):
    """Run tests for at most this long, and add a table of those that ended to the report."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        flags = ["--quiet", "--tb=short", f"--numprocesses={workers}", f"--timeout={TEST_SECONDS}"]
        command = [sys.executable, "-m", "pytest", *flags, "-m", "not wide", f"--junitxml={results}", *names]
        with subprocess.Popen(command, cwd=ROOT) as process:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT)  # pytest still writes what it has
        cases = [case for case in ElementTree.parse(results).iter("testcase") if case.get("name")]

    outcomes = defaultdict(Counter)
    failed = []
    for case in cases:
        file = case.get("classname").replace(".", "/") + ".py"
        kinds = {child.tag for child in case}
        if kinds & {"failure", "error"}:
            outcomes[file]["failed"] += 1
            failed.append(f"{file}::{case.get('name')}")
        elif "skipped" in kinds:
            outcomes[file]["skipped"] += 1
        else:
            outcomes[file]["passed"] += 1
    rows = [[file, counts["passed"], counts["failed"], counts["skipped"]] for file, counts in outcomes.items()]
    report.table(["Tests", "Passed", "Failed", "Skipped"], rows)
    for name in failed:
        report.line(f"- Failed: `{name}`")
    if process.returncode not in (0, 1):
        report.line("- The tests were cut off before their end.")
    return process.returncode == 0


def profile_step(case, folder, pipe):
    """Send the kernels that take the most time in the third step of SFT, with each one's share and launches."""
    profiler = torch.profiler.profile()
    steps = []

    def step_ended(metrics):
        steps.append(gpu.now())
        if len(steps) == 2:
            profiler.start()
        if len(steps) == 3:
            profiler.stop()
            kernels = [event for event in profiler.key_averages() if event.device_type.name.lower() == gpu.device()]
            seconds = {event: max(event.self_device_time_total, event.self_cpu_time_total) / 1e6 for event in kernels}
            longest = sorted(kernels, key=seconds.get, reverse=True)[:PROFILED_KERNELS]
            step = steps[2] - steps[1]
            pipe.send([[f"`{event.key[:80]}`", f"{seconds[event] / step:.1%}", event.count] for event in longest])
            os._exit(0)

    gpu.train_treadle(replace(case, steps=2), *gpu.build(case), f"{folder}/run", step_ended)


def watch_memory(case, folder, pipe):
    """Send the most memory that has been reserved and allocated, after every fifth step of GRPO."""
    rows = []

    def step_ended(metrics):
        if metrics["step"] % 5 == 0:
            peaks = (torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated())
            rows.append([metrics["step"], *(f"{peak / 1e9:.2f}" for peak in peaks)])
        if metrics["step"] == WATCHED_STEPS:
            pipe.send(rows)
            os._exit(0)

    gpu.train_treadle(replace(case, steps=WATCHED_STEPS - 1), *gpu.build(case), f"{folder}/run", step_ended)


def look_closer(options, report):
    """Run the named tests, the profile and the watch on memory. Return whether all of them went well."""
    deadline = time.monotonic() + SECONDS
    went_well = not options.tests or run_tests(options.tests, options.workers, SECONDS / 2, report)
    parts = [
        (profile_step, "sft", ["Kernel in a step of SFT", "Share of the step", "Launches"]),
        (watch_memory, "grpo", ["Step of GRPO", "Most reserved, GB", "Most allocated, GB"]),
    ]
    for function, title, header in parts:
        case = gpu.toy(gpu.CASES[title]) if options.toy else gpu.CASES[title]
        with tempfile.TemporaryDirectory() as folder:
            rows = gpu.in_process(function, case, folder, seconds=deadline - time.monotonic())
        if rows is None:
            report.line(f"- `{function.__name__}` failed or ran out of time.")
            went_well = False
        else:
            report.table(header, rows)
    return went_well


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["tests", "speed", "again"])
    parser.add_argument("tests", nargs="*", help="tests to run, by pytest's names for them")
    parser.add_argument("--out", type=Path, default=Path("runs/on-gpu"), help="the folder for the tables")
    parser.add_argument("--workers", type=int, default=12, help="processes for the tests")
    parser.add_argument("--toy", action="store_true", help="tiny models on any device, to try this script")
    options = parser.parse_intermixed_args()
    if not (options.toy or torch.cuda.is_available()):
        parser.error("torch sees no CUDA device. Pass --toy to try the script on a CPU.")

    report = gpu.Report(options.out / f"{options.command}.md")
    report.line(gpu.describe_machine())
    if options.command == "tests":
        went_well = run_tests(options.tests or ["tests/gpu"], options.workers, SECONDS, report)
    elif options.command == "speed":
        went_well = gpu.compare(gpu.CASES, report, toy_sizes=options.toy, seconds=SECONDS)
    else:
        went_well = look_closer(options, report)
    print(f"The tables are in {report.file}.")
    return 0 if went_well else 1


if __name__ == "__main__":
    sys.exit(main())
