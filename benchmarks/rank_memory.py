"""Measures how much memory each of two ranks needs under several layouts, beside one process, on random models.

    python benchmarks/rank_memory.py

Figures are the peak resident memory of the fuller rank. Each run is a process of its own, in float32. Large tensors
are kept out of glibc's heap, whose gaps would otherwise count as memory in use.
"""

import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

os.environ["OMP_NUM_THREADS"] = "1"

import psutil

import treadle
from treadle.engine.allocators import keep_freed_memory, return_freed_memory

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 8192}
DENSE = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, **HEADS}
LARGE = DENSE | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
EXPERTS = DENSE | {"model_type": "mixtral", "intermediate_size": 2048, "num_local_experts": 16, "num_hidden_layers": 8}
SMALLEST = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}


class Figures(NamedTuple):
    """Bytes of resident memory on the fuller rank."""

    loading_peak: int
    training_peak: int
    training_growth: int  # from the start of training to its peak


class ReportPeaks(treadle.Callback):
    """Ends the run after this many steps, before anything is saved. The error's message carries the `Figures`."""

    def __init__(self, steps):
        self.steps = steps

    def on_start(self, trainer):
        self.ranks = trainer.ranks
        self.loading_peak = peak()
        keep_freed_memory(frugal=True)
        return_freed_memory()
        self.before_training = psutil.Process().memory_info().rss
        if not self.steps:
            self.report(training_peak=0)

    def after_step(self, state, result):
        if state.step == self.steps:
            self.report(training_peak=peak())

    def report(self, training_peak):
        own = (self.loading_peak, training_peak, training_peak - self.before_training)
        largest = [max(of_all_ranks) for of_all_ranks in zip(*self.ranks.gather(own), strict=True)]
        raise treadle.TreadleError("peaks " + " ".join(map(str, largest)))


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def run(model, tokens, steps, parallel):
    with tempfile.TemporaryDirectory() as out:
        options = treadle.Pretrain(
            model=model,
            from_scratch=True,
            tokenizer="bytes",
            out=out,
            precision="float32",
            steps=steps + 1,
            batch_size=1 if tokens > 1024 else 2,
            micro_batch_tokens=tokens,
            data=treadle.DataOptions(
                train=[{"text": f"{n} " + "some text " * tokens} for n in range(4)], max_length=tokens
            ),
            parallel=treadle.ParallelOptions(**{"dp": 1} | parallel),
            log=treadle.LogOptions(level="error", tensorboard=False, peak_tflops=1),
        )
        try:
            treadle.train(options, callbacks=[ReportPeaks(steps)])
        except treadle.TreadleError as error:
            if "peaks " not in str(error):
                raise
            numbers = str(error).rpartition("peaks ")[2].split()[:3]
            return Figures(*map(int, numbers))


def measured(model, *, tokens, steps, layout):
    """Return the `Figures` of a run in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run, model, tokens, steps, layout).result()


def activations(layout):
    """Return what a sample of 8,192 tokens takes beyond one of 4,096, which leaves out the weights' memory."""
    longer = measured(DENSE, tokens=8192, steps=1, layout=layout)
    shorter = measured(DENSE, tokens=4096, steps=1, layout=layout)
    return longer.training_growth - shorter.training_growth


def training_experts(layout):
    """Return the peak of training, less that of a model of next to no size, which leaves out the libraries."""
    large = measured(EXPERTS, tokens=64, steps=2, layout=layout)
    smallest = measured(EXPERTS | SMALLEST, tokens=64, steps=2, layout=layout)
    return large.training_peak - smallest.training_peak


def loading(layout):
    """Return the peak of loading, less that of a model of next to no size, which leaves out the libraries."""
    large = measured(LARGE, tokens=64, steps=0, layout=layout)
    smallest = measured(LARGE | SMALLEST, tokens=64, steps=0, layout=layout)
    return large.loading_peak - smallest.loading_peak


def main():
    comparisons = [
        ("activations of 4,096 tokens", activations, [{"cp": 2}, {"tp": 2}]),
        ("training 200M in experts", training_experts, [{"dp": 2}, {"dp": 2, "ep": 2}]),
        ("loading 370M from scratch", loading, [{"dp": 2}]),
    ]
    for name, measure, layouts in comparisons:
        alone = measure({})
        print(f"{name:32}one process {alone / 1e9:.2f} GB", flush=True)
        for layout in layouts:
            size = measure(layout)
            print(f"{'':32}{layout} {size / 1e9:.2f} GB, which is {size / alone:.2f} of it", flush=True)


if __name__ == "__main__":
    main()
