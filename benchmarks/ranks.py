"""Compare two one-thread ranks with one: their speed, the memory of weights and moments, and the pipeline's bubble.

    python benchmarks/ranks.py --data gsm8k/train.jsonl

Every layout runs SFT on the same batches. The first step is left out of the times.
"""

import argparse
import json
import os
import statistics
import tempfile
from itertools import islice
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import treadle
from treadle.distributed.mesh import local

LAYOUTS = {
    "one": treadle.ParallelOptions(dp=1),
    "replicas": treadle.ParallelOptions(dp=1, replicas=2),
    "dp": treadle.ParallelOptions(dp=2),
    "1f1b": treadle.ParallelOptions(dp=1, pp=2),
    "interleaved": treadle.ParallelOptions(dp=1, pp=2, schedule="interleaved"),
}
STAGES_ON_A_RANK = {"1f1b": 1, "interleaved": 2}


class StateSize(treadle.Callback):
    """Adds two metrics to each step: the fullest rank's bytes of weights and moments, and the micro-batch count."""

    def __init__(self):
        self.trainer = None
        self.micro_batch_count = 0

    def on_start(self, trainer):
        self.trainer = trainer
        schedule = trainer.engine._schedule

        def counting_schedule(micro_batches, forward, backward):
            self.micro_batch_count = len(micro_batches)
            return schedule(micro_batches, forward, backward)

        trainer.engine._schedule = counting_schedule

    def after_step(self, state, result):
        optimizer = self.trainer.engine.optimizers["policy"]
        tensors = list(optimizer.parameters.values())
        for moments in optimizer.state_dict().values():
            tensors.extend(moments.values())
        state_bytes = sum(local(tensor).untyped_storage().nbytes() for tensor in tensors)
        result.metrics["state_bytes"] = max(self.trainer.ranks.gather(state_bytes))
        result.metrics["micro_batches"] = self.micro_batch_count


def train(layout, rows, options):
    """Train in this layout, and return the metrics of each step but the first."""
    with tempfile.TemporaryDirectory() as out:
        settings = treadle.SFT(
            model=options.model,
            out=out,
            batch_size=options.batch_size,
            precision="float32",
            data=treadle.DataOptions(train=rows, shuffle=False),
            parallel=LAYOUTS[layout],
            log=treadle.LogOptions(level="warning"),
        )
        treadle.train(settings, callbacks=[StateSize()])
        lines = (Path(out) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[1:]]


def mean(steps, metric):
    return statistics.fmean(step[metric] for step in steps)


def print_row(layout, steps, one_rank_seconds):
    """Print one layout's figures. `one_rank_seconds` is the step time of the layout `one`, if that has been run."""
    seconds = mean(steps, "step_seconds")
    efficiency = ""
    if one_rank_seconds and layout != "one":
        efficiency = f"{one_rank_seconds / 2 / seconds:.0%}"
    idle = 0
    if "speed/idle" in steps[0]:
        idle = mean(steps, "speed/idle")
    bubble = ""
    if layout in STAGES_ON_A_RANK:
        # In theory a rank idles for (ranks - 1) of every (stages on a rank * micro-batches + ranks - 1) slots.
        slots = STAGES_ON_A_RANK[layout] * mean(steps, "micro_batches") + 1
        bubble = f"{1 / slots:.0%}"
    state_gb = mean(steps, "state_bytes") / 1e9
    peak_gb = steps[-1]["memory/host_peak_gib"] * 2**30 / 1e9
    loss = steps[-1]["loss"]
    print(
        f"{layout:12}{seconds:8.1f}{efficiency:>12}{state_gb:10.2f}{peak_gb:9.2f}{idle:7.0%}{bubble:>8}{loss:9.4f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="Read GSM8K's JSON lines from this file.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--batch_size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=2, help="Time this many steps, after one step of warm-up.")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    options = parser.parse_args()
    row_count = options.batch_size * (options.steps + 1)
    with options.data.open() as lines:
        rows = [json.loads(line) for line in islice(lines, row_count)]
    print(f"{'':12}{'s/step':>8}{'of 2 x one':>12}{'state GB':>10}{'peak GB':>9}{'idle':>7}{'bubble':>8}{'loss':>9}")
    one_rank_seconds = None
    for layout in options.layouts:
        steps = train(layout, rows, options)
        if layout == "one":
            one_rank_seconds = mean(steps, "step_seconds")
        print_row(layout, steps, one_rank_seconds)


if __name__ == "__main__":
    main()
