"""Runs 256 agents at once on a tiny model, or kills an asynchronous run with a random environment again and again.

    python benchmarks/agents.py crowd
    python benchmarks/agents.py kills --kills 50

The asynchronous run samples on the tests' stand-in for a vLLM server, on loopback.
"""

import argparse
import multiprocessing
import random
import secrets
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import openai

import treadle
from treadle.report import jsonl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import runs
import tiny
from vllm_stand_in import StandIn

CROWD_SIZE = 256
CROWD_GROUP_SIZE = 8
KILLED_GROUP_SIZE = 3
KILLED_PROMPT_COUNT = 24
QUIET = treadle.LogOptions(level="error", tensorboard=False, peak_tflops=1)


def crowd(model, folder, options):
    """Have all the agents send each of two requests at the same moment. Return whether any missed a reply."""
    everyone = threading.Barrier(CROWD_SIZE, timeout=300)

    def agent(base_url, api_key, prompt):
        client = openai.OpenAI(base_url=base_url, api_key=api_key, max_retries=0)
        messages = []
        for _ in range(2):
            everyone.wait()
            messages.append({"role": "user", "content": prompt})
            reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content
            messages.append({"role": "assistant", "content": reply})
        return len(reply or "")

    prompt_count = CROWD_SIZE // CROWD_GROUP_SIZE
    run = runs.options(
        treadle.GRPO,
        model,
        folder / "run",
        runs.prompts(prompt_count),
        batch_size=prompt_count,
        steps=1,
        reward=None,
        log=QUIET,
        rollout={"agent": agent, "group_size": CROWD_GROUP_SIZE, "tool_timeout": 300},
    )
    treadle.train(run)
    answered = [row for row in runs.rollouts(run.out) if len(row["calls"]) == 2 and row["reward"] is not None]
    print(f"{len(answered)} of {CROWD_SIZE} agents that asked at the same moment got both of their replies")
    return len(answered) != CROWD_SIZE


class RandomEnvironment:
    """An environment whose delays, observations and rewards no seed can repeat."""

    def reset(self, prompt):
        pass

    def step(self, reply):
        time.sleep(secrets.randbelow(50) / 1000)
        return secrets.token_hex(2), secrets.randbelow(100) / 100, secrets.randbelow(2) == 0


class SetsEventAtStart(treadle.Callback):
    def __init__(self, event):
        self.event = event

    def on_start(self, trainer):
        self.event.set()


class History:
    """Remembers what a run's files held after each kill, and checks that none of it changes later."""

    def __init__(self, out):
        self.out = out
        self.metrics_by_step = {}
        self.rollouts = {}  # by the name of the journal's file and the rollout's seed

    def check(self):
        for row in jsonl.read(self.out / "metrics.jsonl"):
            metrics = (row["loss"], row["grad_norm"], row["reward"])
            first_seen = self.metrics_by_step.setdefault(row["step"], metrics)
            assert first_seen == metrics, f"Step {row['step']} has changed."

        keys = set()
        for file in self.out.glob("journal/*.jsonl"):
            for entry in jsonl.read(file):
                if "rollout" not in entry["value"]:
                    continue
                key = (file.name, entry["key"])
                assert key not in keys, "A finished rollout was sampled again."
                keys.add(key)
                first_seen = self.rollouts.setdefault(key, entry["value"])
                assert first_seen == entry["value"], "A rollout has changed."


def train_until_killed(context, run, seconds):
    """Train in a new process, kill it `seconds` after training begins unless that is None, and return its status."""
    started = context.Event()
    process = context.Process(target=treadle.train, args=(run,), kwargs={"callbacks": [SetsEventAtStart(started)]})
    process.start()
    while process.is_alive() and not started.wait(0.1):
        pass
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode


def asynchronous_run(model, out, url):
    rollout = {
        "environment": RandomEnvironment,
        "backend": "vllm",
        "url": url,
        "max_staleness": 1,
        "stop": list("abcdefghijklmnopqrstuvwxyz"),
        "max_new_tokens": 40,
        "group_size": KILLED_GROUP_SIZE,
    }
    prompts = runs.prompts(KILLED_PROMPT_COUNT)
    return runs.options(
        treadle.GRPO, model, out, prompts, rollout=rollout, reward=None, log=QUIET, save={"every_steps": 3}
    )


def kills(model, folder, options):
    """Kill runs at random moments and resume them, until there have been `--kills` kills and the last run is done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*runs.PRELOAD, "__main__"])
    moments = random.Random(0)
    kill_count = 0
    run_count = 0
    while kill_count < options.kills:
        with closing(StandIn(model)) as server:
            run = asynchronous_run(model, folder / str(run_count), server.url)
            history = History(run.out)
            while True:
                seconds = None
                if kill_count < options.kills:
                    seconds = moments.uniform(0, options.longest)
                status = train_until_killed(context, run, seconds)
                history.check()
                if status >= 0:
                    break
                kill_count += 1
        assert status == 0
        rollouts_by_prompt = Counter(row["prompt_id"] for row in runs.rollouts(run.out))
        assert rollouts_by_prompt == dict.fromkeys(range(KILLED_PROMPT_COUNT), KILLED_GROUP_SIZE)
        run_count += 1
    print(f"{kill_count} kills over {run_count} runs: no logged step changed, and no rollout was sampled twice")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=("crowd", "kills"))
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--longest", type=float, default=2.0, help="the most seconds from a start to its kill")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save(Path(folder, "model"))
        benchmark = {"crowd": crowd, "kills": kills}[options.work]
        return benchmark(model, Path(folder), options)


if __name__ == "__main__":
    sys.exit(main())
