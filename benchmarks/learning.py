"""Check on held-out data that each preference, RL and distillation task makes a real model learn.

    python benchmarks/learning.py grpo stale ppo dpo reward kto simpo distill on-policy nf4 adamw8bit

`stale` is GRPO with a Ray worker at staleness 2. The model learns what it learns in `treadle demo`: to name the last of
five words. A pair's rejected reply is another word of the list.
"""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path

import treadle
from treadle.commands.demo import last_word, questions
from treadle.report import jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
HELD_OUT = questions(100, seed=1)
TRAIN = [row for row in questions(1000, seed=0) if row not in HELD_OUT]
# A run is judged by the first of these metrics that it reports.
JUDGED_METRICS = ("eval/reward", "eval/accuracy", "eval/loss")


def as_pairs(rows):
    rng = random.Random(0)
    pairs = []
    for row in rows:
        words = row["words"]
        pairs.append({"prompt": row["prompt"], "chosen": words[-1], "rejected": rng.choice(words[:-1])})
    return pairs


def as_labelled_replies(rows):
    labelled = []
    for pair in as_pairs(rows):
        labelled.append({"prompt": pair["prompt"], "completion": pair["chosen"], "label": True})
        labelled.append({"prompt": pair["prompt"], "completion": pair["rejected"], "label": False})
    return labelled


def with_completions(rows):
    return [{**row, "completion": row["words"][-1]} for row in rows]


def distillation(*, steps, on_policy):
    """Return a function that builds a distillation run's options. Its loss is the divergence from the teacher."""
    settings = {}
    if on_policy:
        settings["rollout"] = treadle.RolloutOptions(group_size=1, max_new_tokens=12)
    return partial(
        treadle.Distill,
        **settings,
        steps=steps,
        data=treadle.DataOptions(train=with_completions(TRAIN), valid=with_completions(HELD_OUT[:32])),
        distill=treadle.DistillOptions(teacher=TEACHER, on_policy=on_policy),
    )


def reinforcement(options_class, *, steps, lr=2e-5, optimizer="adamw", rollout_settings=None, **settings):
    """Return a function that builds an RL run's options."""
    rollout_settings = rollout_settings or {}
    return partial(
        options_class,
        **settings,
        steps=steps,
        batch_size=2,
        reward=last_word,
        data=treadle.DataOptions(train=TRAIN, valid=HELD_OUT),
        optim=treadle.OptimOptions(name=optimizer, lr=lr, schedule="linear"),
        rollout=treadle.RolloutOptions(group_size=8, max_new_tokens=12, **rollout_settings),
    )


def preference(options_class, *, steps, lr, convert_rows=as_pairs, **settings):
    """Return a function that builds the options of a run on preference data."""
    return partial(
        options_class,
        **settings,
        steps=steps,
        batch_size=8,
        data=treadle.DataOptions(train=convert_rows(TRAIN), valid=convert_rows(HELD_OUT)),
        optim=treadle.OptimOptions(lr=lr, schedule="linear"),
    )


RUNS = {
    "grpo": reinforcement(treadle.GRPO, steps=20),
    "stale": reinforcement(treadle.GRPO, steps=30, rollout_settings={"workers": 1, "max_staleness": 2}),
    "nf4": reinforcement(treadle.GRPO, steps=40, lr=6e-4, quantize="nf4", lora=treadle.LoraOptions(rank=16)),
    "adamw8bit": reinforcement(treadle.GRPO, steps=20, optimizer="adamw8bit"),
    "ppo": reinforcement(treadle.PPO, steps=20),
    "dpo": preference(treadle.DPO, steps=10, lr=1e-5),
    "reward": preference(treadle.RewardModel, steps=30, lr=1e-4),
    "kto": preference(treadle.KTO, steps=15, lr=1e-5, convert_rows=as_labelled_replies),
    "simpo": preference(treadle.DPO, steps=10, lr=1e-5, dpo=treadle.DpoOptions(beta=2.0, loss="simpo")),
    "distill": distillation(steps=8, on_policy=False),
    "on-policy": distillation(steps=24, on_policy=True),
}


def train_and_print(name):
    with tempfile.TemporaryDirectory() as out:
        options = RUNS[name](
            model=MODEL,
            out=out,
            eval=treadle.EvalOptions(before_training=True),
            log=treadle.LogOptions(level="warning"),
        )
        result = treadle.train(options)
        metric = next(key for key in JUDGED_METRICS if key in result.metrics)
        rows = jsonl.read(Path(out) / "metrics.jsonl")
        before, after = [row[metric] for row in rows if metric in row]
    print(f"{name}: {metric} {before:.2f} before, {after:.2f} after {result.step} steps", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    for name in parser.parse_args().runs:
        train_and_print(name)


if __name__ == "__main__":
    main()
