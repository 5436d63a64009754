"""`--precision auto` takes bfloat16 where the hardware has it, and a stored run keeps its own precision."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import treadle
from treadle.checkpoint.format import Checkpoint
from treadle.engine import hardware
from treadle.run.precision import precision_of_start

import runs
import tiny

RELEASED = Path(__file__).parents[1] / "compatibility" / "format-1-4a8e034"
CPU_INFO = Path("/proc/cpuinfo")


def pretend_bfloat16(monkeypatch, present):
    monkeypatch.setattr(hardware, "cpu_multiplies_bfloat16", lambda: present)


@pytest.mark.parametrize("kind", [treadle.SFT, treadle.GRPO])
def test_a_run_that_began_in_float32_stays_in_it_once_auto_means_bfloat16(llama, tmp_path, monkeypatch, kind):
    options = runs.options(kind, llama, tmp_path / "alone", steps=2, precision="auto")
    treadle.train(options)
    treadle.train(replace(options, out=tmp_path / "resumed", stop_after=1))

    pretend_bfloat16(monkeypatch, True)
    treadle.train(replace(options, out=tmp_path / "resumed"))
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "alone")
    treadle.train(replace(options, out=tmp_path / "new", steps=1))
    assert "on cpu in bfloat16" in runs.events(tmp_path / "new", "start")[0]["message"]


def test_fit_keeps_its_precision_too(tmp_path, monkeypatch):
    seen = []

    def forward_step(model, batch):
        output = model(batch)
        seen.append(output.dtype)
        return output.square().mean()

    options = treadle.Fit(out=tmp_path, steps=2, batch_size=2, device="cpu", log=runs.QUIET)
    treadle.fit(torch.nn.Linear(2, 2), list(torch.eye(2)), forward_step, replace(options, stop_after=1))
    pretend_bfloat16(monkeypatch, True)
    treadle.fit(torch.nn.Linear(2, 2), list(torch.eye(2)), forward_step, options)
    assert seen == [torch.float32, torch.float32]


@pytest.mark.parametrize(
    ("asked", "device", "name", "has_bfloat16", "expected"),
    [
        ("auto", "cpu", "bfloat16", True, "bfloat16"),
        ("auto", "cpu", "bfloat16", False, "auto"),
        ("auto", "cuda", "float16", False, "auto"),
        ("float32", "cpu", "bfloat16", True, "float32"),
    ],
)
def test_a_flag_or_other_hardware_changes_the_precision(monkeypatch, asked, device, name, has_bfloat16, expected):
    pretend_bfloat16(monkeypatch, has_bfloat16)
    assert precision_of_start(asked, torch.device("cpu"), {"device": device, "name": name}) == expected


def test_the_precision_of_a_released_run_is_found_in_its_events(tmp_path):
    run = shutil.copytree(RELEASED / "dpo", tmp_path / "run")
    step = run / "checkpoints" / "step-00000001"
    assert Checkpoint(step).record["pinned"]["precision"] == {"device": "cpu", "name": "float32"}

    # This start saved nothing, so the checkpoint is not its work.
    later = {"kind": "resume", "step": 1, "message": "Resuming run after step 1, on cuda:0 in bfloat16."}
    with (run / "events.jsonl").open("a") as events:
        events.write(json.dumps(later) + '\n{"kind": "sa')
    assert Checkpoint(step).record["pinned"]["precision"] == {"device": "cpu", "name": "float32"}
    (run / "events.jsonl").unlink()
    assert Checkpoint(step).record["pinned"]["precision"] is None


@pytest.mark.skipif(not CPU_INFO.exists() or "avx512_bf16" not in CPU_INFO.read_text(), reason="it needs bfloat16")
@pytest.mark.parametrize("flags", [["sft"], ["grpo", "--reward", "regex:a", "--lora.rank", "4"]], ids=["sft", "grpo"])
def test_verify_passes_on_the_cpus_own_bfloat16_matmuls(llama, tmp_path, flags):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", runs.chats() if flags == ["sft"] else runs.prompts())
    command = [sys.executable, "-m", "treadle", "verify", *flags, "--model", llama, "--data.train", rows]
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "DEFAULT"}
    done = subprocess.run([*command, "--device", "cpu"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "bfloat16" in done.stdout + done.stderr
