"""What splitting saves each of two ranks, beside one process, on random models.

    python benchmarks/rank_memory.py

Figures are the peak resident memory of the fuller rank. Each run is a process of its own, in float32. Large tensors
are kept out of glibc's heap, whose gaps would otherwise count as memory in use.
"""

import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor

os.environ["OMP_NUM_THREADS"] = "1"

import psutil

import treadle
from treadle.engine.allocators import keep_freed_memory, return_freed_memory

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 8192}
DENSE = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, **HEADS}
LARGE = DENSE | {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
EXPERTS = DENSE | {"model_type": "mixtral", "intermediate_size": 2048, "num_local_experts": 16, "num_hidden_layers": 8}
SMALLEST = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}


class Peaks(treadle.Callback):
    """Ends the run before anything is saved."""

    def __init__(self, steps):
        self.steps = steps

    def on_start(self, trainer):
        self.ranks, self.loaded = trainer.ranks, peak()
        keep_freed_memory(frugal=True)
        return_freed_memory()
        self.before = psutil.Process().memory_info().rss
        if not self.steps:
            self.report(0)

    def after_step(self, state, result):
        if state.step == self.steps:
            self.report(peak())

    def report(self, trained):
        figures = self.ranks.gather((self.loaded, trained, trained - self.before))
        raise treadle.TreadleError("peaks " + " ".join(str(max(each)) for each in zip(*figures, strict=True)))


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
            treadle.train(options, callbacks=[Peaks(steps)])
        except treadle.TreadleError as error:
            if "peaks " not in str(error):
                raise
            return [int(each) for each in str(error).rpartition("peaks ")[2].split()[:3]]


def measured(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(run, *arguments).result()


def without_libraries(figure, model, tokens, steps, parallel):
    """Less the same figure of a model of next to no size."""
    return (
        measured(model, tokens, steps, parallel)[figure] - measured(model | SMALLEST, tokens, steps, parallel)[figure]
    )


def activations(parallel):
    """What a sample of 8,192 tokens takes beyond one of 4,096, which leaves out the weights and their gradients."""
    return measured(DENSE, 8192, 1, parallel)[2] - measured(DENSE, 4096, 1, parallel)[2]


def main():
    works = {
        "activations of 4,096 tokens": (activations, [{"cp": 2}, {"tp": 2}]),
        "training 200M in experts": (
            lambda layout: without_libraries(1, EXPERTS, 64, 2, layout),
            [{"dp": 2}, {"dp": 2, "ep": 2}],
        ),
        "loading 370M from scratch": (lambda layout: without_libraries(0, LARGE, 64, 0, layout), [{"dp": 2}]),
    }
    for name, (measure, layouts) in works.items():
        alone = measure({})
        print(f"{name:32}one process {alone / 1e9:.2f} GB", flush=True)
        for layout in layouts:
            size = measure(layout)
            print(f"{'':32}{layout} {size / 1e9:.2f} GB, which is {size / alone:.2f} of it", flush=True)


if __name__ == "__main__":
    main()
