"""Runs that earlier releases stored must resume and export for ever. make.py wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import treadle
from treadle.checkpoint.format import Checkpoint
from treadle.checkpoint.migration import FORMAT
from treadle.cli.main import main

import runs
import tiny

HERE = Path(__file__).parent
STORED = [
    pytest.param(folder, name, expected, id=f"{folder.name}/{name}")
    for folder in sorted(HERE.glob("format-*"))
    for name, expected in json.loads((folder / "expected.json").read_text()).items()
]


def continuing(run, stored):
    """Return the flags that continue a copy of a stored run, with its inputs where they now lie."""
    config = yaml.safe_load((run / "config.yaml").read_text())
    flags = ["--config", str(run / "config.yaml"), "--out", str(run), "--parallel.dp", "1"]
    flags += ["--data.train", str(stored / Path(config["data"]["train"]).name)]
    if "distill" in config:
        flags += ["--distill.teacher", str(stored / "teacher")]
    return flags


def test_every_earlier_format_has_stored_runs():
    assert {folder.name.split("-")[1] for folder in HERE.glob("format-*")} >= {str(n) for n in range(1, FORMAT)}


@pytest.mark.parametrize(("stored", "name", "expected"), STORED)
def test_a_stored_run_exports_reports_and_goes_on_as_it_did_then(tmp_path, stored, name, expected):
    task = expected.get("task", name)
    run = shutil.copytree(stored / name, tmp_path / "moved")
    loader = AutoModelForSequenceClassification if task == "reward" else AutoModelForCausalLM
    assert loader.from_pretrained(treadle.export(run, tmp_path / "to")).config.vocab_size == 257
    assert treadle.write_report([run], tmp_path / "report.html").exists()
    assert main([task, *continuing(run, stored)]) == 0
    assert Checkpoint(run / "checkpoints" / "step-00000002").read("counters").items() >= expected["counters"].items()
    assert runs.column(run, "step") == [1, 2]
    for key in ("loss", "grad_norm"):
        assert runs.column(run, key)[-1] == pytest.approx(expected[key], rel=1e-3)


@pytest.mark.parametrize("task", ["grpo", "ppo"])
def test_a_stored_journal_still_counts_now_that_the_default_of_deterministic_has_changed(tmp_path, task):
    stored = HERE / "format-1-4a8e034"
    run = shutil.copytree(stored / task, tmp_path / "moved")
    config = run / "config.yaml"
    assert "deterministic: false\n" in config.read_text()
    config.write_text(config.read_text().replace("deterministic: false\n", ""))
    assert main([task, *continuing(run, stored), "--steps", "3", "--stop_after", "2"]) == 0
    assert (run / "journal/settings.txt").read_text() == (stored / task / "journal/settings.txt").read_text()


def test_a_stored_run_keeps_its_rules_for_reading_rows_at_every_start(tmp_path):
    """A `context` is now read, and a label of -1 is refused. Either would stop a run that had them from the start."""
    stored = HERE / "format-1-4a8e034"
    run = shutil.copytree(stored / "sft", tmp_path / "moved")
    rows = [json.loads(line) for line in (stored / "rows.jsonl").read_text().splitlines()]
    tiny.write_jsonl(tmp_path / "rows.jsonl", [{**row, "context": "Count.", "label": -1} for row in rows])
    flags = continuing(run, tmp_path)
    assert main(["sft", *flags]) == 0
    expected = json.loads((stored / "expected.json").read_text())["sft"]
    assert runs.column(run, "loss")[-1] == pytest.approx(expected["loss"], rel=1e-3)
    assert main(["sft", *flags, "--steps", "3"]) == 0


def test_a_run_whose_tokens_were_corrected_says_so_once_and_goes_on_from_the_same_example(tmp_path):
    """The first release trained on rows labelled false, here every other one. It stopped after two rows of six."""
    stored = HERE / "format-1"
    run = shutil.copytree(stored / "corrected", tmp_path / "moved")
    moved = ["--config", str(run / "config.yaml"), "--out", str(run), "--data.train", str(stored / "labelled.jsonl")]
    assert main(["sft", *moved, "--stop_after", "2"]) == 0
    assert main(["sft", *moved]) == 0
    assert runs.column(run, "tokens") == [7, 9, 0, 13, 0, 17]  # row n has 2n + 7
    assert sum("began with an earlier treadle" in line for line in (run / "events.jsonl").read_text().splitlines()) == 1
