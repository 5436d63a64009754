"""Stores half-done runs with an environment and with an agent, as this version of treadle writes them:

    python tests/compatibility/make_turns.py COMMIT

It writes the folder `turns-COMMIT`. Each run's checkpoint has a queued step and a replay buffer, and its journal has
the next episode. No seed repeats what the programs below do, so a resume can get that episode only from the journal.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from treadle.cli.main import main

MODEL = {
    "model_type": "llama",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}
PROGRAMS = '''import secrets

import httpx


class Dice:
    def reset(self, **row):
        return None

    def step(self, reply):
        return secrets.token_hex(1), secrets.randbelow(100) / 100, secrets.randbelow(3) == 0


def agent(base_url, api_key, prompt):
    """Continue a reply, and then start a new chat. The rollouts of one prompt fail."""

    def ask(*messages):
        headers = {"Authorization": f"Bearer {api_key}"}
        answer = httpx.post(f"{base_url}/chat/completions", json={"messages": messages}, headers=headers, timeout=60)
        return answer.json()["choices"][0]["message"]

    question = {"role": "user", "content": prompt}
    ask(question, ask(question), {"role": "user", "content": secrets.token_hex(1)})
    ask({"role": "user", "content": secrets.token_hex(1)})
    assert prompt != "5 is"
    return secrets.randbelow(100) / 100
'''
COMMON = (
    "--model start --data.train rows.jsonl --data.shuffle false --reward regex:[a-m] --steps 5 --batch_size 2 "
    "--rollout.group_size 2 --rollout.steps_per_episode 2 --replay.episodes 1 --replay.groups 1 --optim.lr 0.01 "
    "--save.keep 2 --device cpu --precision float32 --log.tensorboard false"
)
STOPS = json.dumps(list("abcdefghijklmnopqrstuvwxyz"), separators=(",", ":"))
RUNS = {
    "environment": f"--rollout.environment programs.py:Dice --rollout.max_new_tokens 30 --rollout.stop {STOPS}",
    "agent": "--rollout.agent programs.py:agent --rollout.max_new_tokens 4",
}


def store(name, home):
    """Store the run after step 1, with the journal as it is after step 4. Return what steps 2 to 4 gave."""
    command = ["grpo", *COMMON.split(), *RUNS[name].split(), "--out", name]
    assert main([*command, "--stop_after", "1"]) == 0
    shutil.copytree(name, home / name, ignore=shutil.ignore_patterns("run.log", ".lock"))
    assert main([*command, "--stop_after", "4"]) == 0
    shutil.copytree(Path(name, "journal"), home / name / "journal", dirs_exist_ok=True)
    shutil.copytree(Path(name, "rollouts"), home / f"{name}-rollouts")
    return [json.loads(line) for line in Path(name, "metrics.jsonl").read_text().splitlines()]


def make(commit):
    home = Path(__file__).absolute().with_name(f"turns-{commit}")
    home.mkdir()
    rows = [{"prompt": f"{number} is", "completion": " a number"} for number in range(12)]
    inputs = {"rows.jsonl": "".join(json.dumps(row) + "\n" for row in rows), "programs.py": PROGRAMS}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for name, text in inputs.items():
            Path(name).write_text(text)
            shutil.copy(name, home)
        flags = "--from_scratch true --tokenizer bytes --data.train rows.jsonl --steps 1 --device cpu --out start"
        assert main(["sft", "--model", json.dumps(MODEL), *flags.split()]) == 0
        metrics = {name: store(name, home) for name in RUNS}
    (home / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")


if __name__ == "__main__":
    make(sys.argv[1])
