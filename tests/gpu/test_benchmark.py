"""benchmarks/gpu.py keeps working: every case and every side, at toy sizes."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


@pytest.mark.anywhere
@pytest.mark.wide
def test_every_case_gives_a_line_beside_transformers():
    lines = subprocess.run([sys.executable, SCRIPT, "--toy"], check=True, capture_output=True, text=True).stdout
    sides = [tuple(line.split()[:2]) for line in lines.splitlines()]
    assert {(case, "treadle") for case in ("sft", "lora", "decode-64", "decode-256", "grpo")} <= set(sides)
    assert {("sft", "Trainer"), ("lora", "Trainer"), ("decode-64", "generate")} <= set(sides)
