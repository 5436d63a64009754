"""Build the token cache for growing amounts of text, beside `datasets.map` with the same tokenizer and cores.

    python benchmarks/token_cache.py --megabytes 100 1000 --text input.txt

Each measurement runs in a fresh process, and its time leaves out imports and loading the tokenizer.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil


def write_documents(path, megabytes, source, plain):
    """Documents of about 3 kB, made of the source's lines in random order."""
    rng = random.Random(0)
    if source:
        lines = [line for line in Path(source).read_text(encoding="utf-8").splitlines() if line.strip()]
    else:
        words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(1, 8))) for _ in range(20_000)]
        lines = [" ".join(rng.choices(words, k=10)) + "." for _ in range(20_000)]
    count = max(1, 3000 * len(lines) // sum(map(len, lines)))
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            text = "\n".join(rng.choices(lines, k=rng.randint(1, 2 * count)))
            file.write(((text if plain else json.dumps({"text": text})) + "\n").encode())


def with_treadle(tokenizer, path, cache):
    from treadle.data.corpus import open_corpus
    from treadle.data.options import DataOptions

    def run():
        corpus = open_corpus("text", DataOptions(train=path, cache=cache), tokenizer, context=2048, seed=0)
        corpus.feed(1).next()
        return len(corpus.train[0].table.tokens)

    return run


def with_datasets(tokenizer, path, cache, processes):
    import datasets
    import pyarrow.compute as pc

    datasets.disable_progress_bars()

    def tokenize(batch):
        texts = [text + tokenizer.eos_token for text in batch["text"]]
        return tokenizer(texts, return_attention_mask=False, return_token_type_ids=False, verbose=False)

    def run():
        rows = datasets.Dataset.from_json(path, cache_dir=cache)
        rows = rows.map(tokenize, batched=True, remove_columns=["text"], num_proc=processes)
        return sum(pc.sum(pc.list_value_length(chunk)).as_py() for chunk in rows.data["input_ids"].chunks)

    return run


def measure(method, tokenizer, path, cache):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    if method == "treadle":
        run = with_treadle(tokenizer, path, cache)
    else:
        run = with_datasets(tokenizer, path, cache, int(method) or None)
    peak, done, me = 0, threading.Event(), psutil.Process()

    def watch():
        nonlocal peak
        while True:
            try:
                # Pages of mapped files are the operating system's cache, not memory that the process needs.
                infos = [process.memory_info() for process in (me, *me.children(recursive=True))]
                peak = max(peak, sum(info.rss - getattr(info, "shared", 0) for info in infos))
            except psutil.NoSuchProcess:
                pass
            if done.wait(0.1):
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.perf_counter()
    tokens = run()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    print(json.dumps({"seconds": seconds, "peak": peak, "tokens": tokens}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--text", help="a text file to draw lines from (default: made-up words)")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--plain", action="store_true", help="one plain text file; treadle only")
    parser.add_argument("--scratch", help="where the text and the caches go for the while")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure[0], args.tokenizer, *args.measure[1:])

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    methods = {"treadle": "treadle", "treadle, second start": "treadle"}
    if not args.plain:
        methods |= {"datasets.map, threads": "0", f"datasets.map, {cores} processes": str(cores)}
    print(f"{args.tokenizer}, {cores} cores\n")
    print("| Text (MB) | Method | Seconds | MB/s | Peak memory (MB) | Tokens |\n|---:|---|---:|---:|---:|---:|")
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
            path = Path(folder) / ("text.txt" if args.plain else "text.jsonl")
            write_documents(path, megabytes, args.text, args.plain)
            for label, method in methods.items():
                command = [sys.executable, __file__, "--tokenizer", args.tokenizer, "--measure", method]
                output = subprocess.check_output([*command, str(path), f"{folder}/cache-{method}"], text=True)
                result = json.loads(output.splitlines()[-1])
                seconds = result["seconds"]
                figures = (
                    f"{seconds:.2f} | {megabytes / seconds:.1f} | {result['peak'] / 1e6:.0f} | {result['tokens']:,}"
                )
                print(f"| {megabytes:g} | {label} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
