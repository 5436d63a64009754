"""Kill runs with SIGKILL at random moments, saves included, and check that each ends as an uninterrupted run does.

    python benchmarks/kills.py --kills 100

The models are tiny and save at every step, so that a good share of the kills land in the middle of a save.
"""

import argparse
import multiprocessing
import random
import signal
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import transformers

import treadle
from treadle.report import jsonl

# GPT-2 has dropout by default, so a resumed run must restore the random state too.
MODEL = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}
# Metrics that begin so depend on the clock or the machine, and are not compared.
TIMED_METRICS = ("step_seconds", "time/", "speed/", "memory/")


@dataclass(frozen=True)
class Attempt:
    """How one process that started or resumed a run has ended."""

    killed: bool
    seconds: float


def reward(completion_ids, **columns):
    return [sum(ids) / len(ids) for ids in completion_ids]


def recipes():
    """Return the options of a tiny SFT run and of a tiny GRPO run."""
    rows = [{"prompt": f"{n} and {n}: ", "completion": "so " * n} for n in range(1, 11)]
    settings = {
        "model": MODEL,
        "from_scratch": True,
        "tokenizer": "bytes",
        "steps": 12,
        "batch_size": 3,
        "data": treadle.DataOptions(train=rows, valid=rows[:2], test=rows[2:4]),
        "save": treadle.SaveOptions(every_steps=1, keep=2),
        "eval": treadle.EvalOptions(every_steps=5),
        "log": treadle.LogOptions(level="error", peak_tflops=1),
    }
    sft = treadle.SFT(**settings, micro_batch_tokens=24)
    grpo = treadle.GRPO(
        **settings,
        reward=reward,
        rollout=treadle.RolloutOptions(group_size=3, max_new_tokens=5, steps_per_episode=2, passes=2),
        replay=treadle.ReplayOptions(episodes=2),
    )
    return [sft, grpo]


def train(options, started):
    transformers.logging.disable_progress_bar()
    started.set()
    treadle.train(options)


def attempt(options, *, kill_after):
    """Start or resume the run in a new process, and kill it after `kill_after` seconds, unless that is None."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["treadle.run.language", "transformers.models.gpt2.modeling_gpt2"])
    started = context.Event()
    process = context.Process(target=train, args=(options, started))
    process.start()
    started.wait(timeout=300)
    start = time.perf_counter()
    process.join(timeout=kill_after)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL), f"The run in {options.out} failed to resume."
    return Attempt(killed=process.exitcode != 0, seconds=time.perf_counter() - start)


def without_timings(row):
    return {key: value for key, value in row.items() if not key.startswith(TIMED_METRICS)}


def outcome(folder):
    """Return what a kill must not change: a run's metrics, and the bytes of its weights and its rollouts."""
    metrics = [without_timings(row) for row in jsonl.read(folder / "metrics.jsonl")]
    files = [folder / "model" / "model.safetensors", *sorted(folder.glob("rollouts/*.jsonl"))]
    return metrics, [file.read_bytes() for file in files]


def check_recipe(recipe, *, wanted_kills, rng, scratch):
    """Run the recipe again and again until it has been killed often enough, and compare every finished run."""
    uninterrupted = replace(recipe, out=scratch / "alone")
    run_seconds = attempt(uninterrupted, kill_after=None).seconds
    kills = 0
    kills_during_saves = 0
    finished_runs = 0
    while kills < wanted_kills:
        options = replace(recipe, out=scratch / str(finished_runs))
        while True:
            kill_after = rng.uniform(0, run_seconds) if kills < wanted_kills else None
            if not attempt(options, kill_after=kill_after).killed:
                break
            kills += 1
            if any(options.out.glob("checkpoints/.*")):  # A checkpoint has a hidden name until it is complete.
                kills_during_saves += 1
        assert outcome(options.out) == outcome(uninterrupted.out), f"A killed {recipe.task} run ended differently."
        finished_runs += 1
    counts = f"{kills} kills, {kills_during_saves} during a save, over {finished_runs} runs"
    print(f"{recipe.task}: {counts}: all bit-identical")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100, help="Kill this many times, half in SFT and half in GRPO.")
    parser.add_argument("--seed", type=int, default=0, help="Choose the moments of the kills with this seed.")
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    for recipe in recipes():
        with tempfile.TemporaryDirectory() as scratch:
            check_recipe(recipe, wanted_kills=arguments.kills / 2, rng=rng, scratch=Path(scratch))


if __name__ == "__main__":
    main()
