"""benchmarks/on_gpu.py keeps working: each of its commands, and every case and side of gpu.py, at toy sizes."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "on_gpu.py"

pytestmark = [pytest.mark.anywhere, pytest.mark.wide]


def rows_of(command, folder, *arguments):
    subprocess.run([sys.executable, SCRIPT, command, *arguments, "--toy", "--out", folder, "--workers=1"], check=True)
    lines = (folder / f"{command}.md").read_text().splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]


def test_every_case_gives_a_line_beside_transformers(tmp_path):
    sides = {tuple(row[:2]) for row in rows_of("speed", tmp_path)}
    assert {(case, "treadle") for case in ("sft", "lora", "decode-64", "decode-256", "grpo")} <= sides
    assert {("sft", "Trainer"), ("lora", "Trainer"), ("decode-64", "generate"), ("grpo", "nondeterministic")} <= sides


def test_a_closer_look_gives_the_tests_outcomes_a_profile_and_the_memory(tmp_path):
    test = "tests/gpu/test_training.py::test_the_default_path_of_this_machine_gives_the_stock_gradient"
    rows = rows_of("again", tmp_path, test)
    assert ["tests/gpu/test_training.py", "1", "0", "0"] in rows
    assert any(row[1].endswith("%") for row in rows) and rows[-1][0] == "30"
