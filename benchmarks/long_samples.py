"""Measure the peak memory of a training step as its one sample grows, while the micro-batch stays the same size.

    python benchmarks/long_samples.py small     # a 12M model from scratch, at 2,000 and at 20,000 tokens
    python benchmarks/long_samples.py smollm2   # SmolLM2-135M at 8,000 tokens

Each length runs in a process of its own. One short step comes first, so that the optimizer's state is counted.
"""

import argparse
import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor

SMALL = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
}
MODELS = {
    "small": ({"model": SMALL, "from_scratch": True, "tokenizer": "bytes", "micro_batch_tokens": 1024}, [2000, 20000]),
    "smollm2": ({"model": "HuggingFaceTB/SmolLM2-135M"}, [8000]),
}


def measure(settings, length):
    """Train on a short sample and then on one of this length, and return the last step's metrics."""
    import treadle

    rows = [{"input_ids": random.Random(0).choices(range(256), k=size)} for size in (16, length)]
    with tempfile.TemporaryDirectory() as out:
        options = treadle.SFT(
            **settings,
            out=out,
            batch_size=1,
            precision="float32",
            data=treadle.DataOptions(train=rows, shuffle=False),
            log=treadle.LogOptions(level="warning"),
        )
        return treadle.train(options).metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    settings, lengths = MODELS[parser.parse_args().model]
    peaks = []
    for length in lengths:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            metrics = process.submit(measure, settings, length).result()
        peak_gib = metrics.get("memory/device_peak_gib", metrics["memory/host_peak_gib"])
        peak_gb = peak_gib * 2**30 / 1e9
        peaks.append(peak_gb)
        seconds = metrics["step_seconds"]
        print(f"{metrics['tokens']:,} tokens: {peak_gb:.2f} GB at the peak, {seconds:.0f} s", flush=True)
    if len(peaks) > 1:
        print(f"{lengths[-1] // lengths[0]} times the length takes {peaks[-1] / peaks[0]:.2f} times the memory")


if __name__ == "__main__":
    main()
