"""Stores half-done runs in today's checkpoint format. Run it once for each format, when that is new.

python tests/compatibility/make.py
"""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

from treadle.cli.main import main
from treadle.loop.checkpoint import FORMAT

MODEL = {
    "model_type": "llama",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
}
COMMON = "--data.train rows.jsonl --steps 2 --batch_size 2 --optim.lr 0.01 --device cpu --precision float32"
RUNS = {
    "sft": ["--model", json.dumps(MODEL), "--from_scratch", "true", "--tokenizer", "bytes", "--parallel.dp", "2"],
    # In the middle of an episode, so that the next step's rollouts are the stored ones.
    "ppo": [
        *("--model", "sft", "--reward", "regex:[a-m]", "--lora.rank", "2", "--replay.episodes", "1"),
        *("--rollout.steps_per_episode", "2", "--rollout.group_size", "3", "--rollout.max_new_tokens", "6"),
    ],
}


def make():
    home = Path(__file__).absolute().with_name(f"format-{FORMAT}")
    home.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        rows = [{"prompt": f"{number} is", "completion": " odd" if number % 2 else " even"} for number in range(6)]
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        shutil.copy("rows.jsonl", home)
        expected = {}
        for task, flags in RUNS.items():
            command = [task, *COMMON.split(), *flags, "--log.tensorboard", "false", "--out", task]
            assert main([*command, "--stop_after", "1"]) == 0
            shutil.copytree(task, home / task, ignore=shutil.ignore_patterns("run.log", ".lock"))
            assert main(command) == 0
            row = json.loads(Path(task, "metrics.jsonl").read_text().splitlines()[-1])
            state = json.loads(Path(task, "checkpoints", "step-00000002", "state.json").read_text())["state"]
            expected[task] = {"loss": row["loss"], "grad_norm": row["grad_norm"], "counters": state["counters"]}
        (home / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    make()
