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
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

DOCUMENT_CHARACTERS = 3000


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    tokens: int


class MemoryWatcher(threading.Thread):
    """Keeps the peak memory of this process and its children, which it reads ten times a second."""

    def __init__(self):
        super().__init__(daemon=True)
        self.peak_bytes = 0
        self._process = psutil.Process()
        self._done = threading.Event()

    def run(self):
        while True:
            with suppress(psutil.NoSuchProcess):
                self.peak_bytes = max(self.peak_bytes, self._used_bytes())
            if self._done.wait(timeout=0.1):
                return

    def stop(self):
        self._done.set()
        self.join()

    def _used_bytes(self):
        total = 0
        for process in (self._process, *self._process.children(recursive=True)):
            memory = process.memory_info()
            # Pages of mapped files are the operating system's cache, not memory that the process needs.
            total += memory.rss - getattr(memory, "shared", 0)
        return total


def made_up_lines(rng):
    words = []
    for _ in range(20_000):
        letters = rng.choices("etaoinshrdlucmfwyp", k=rng.randint(1, 8))
        words.append("".join(letters))
    return [" ".join(rng.choices(words, k=10)) + "." for _ in range(20_000)]


def write_documents(path, megabytes, *, source, plain):
    """Write documents of about 3 kB, made of the source file's lines in random order, as JSON lines or plain text."""
    rng = random.Random(0)
    if source:
        source_text = Path(source).read_text(encoding="utf-8")
        lines = [line for line in source_text.splitlines() if line.strip()]
    else:
        lines = made_up_lines(rng)
    character_count = sum(len(line) for line in lines)
    mean_line_count = max(1, DOCUMENT_CHARACTERS * len(lines) // character_count)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            line_count = rng.randint(1, 2 * mean_line_count)
            document = "\n".join(rng.choices(lines, k=line_count))
            if not plain:
                document = json.dumps({"text": document})
            file.write(f"{document}\n".encode())


def with_treadle(tokenizer, path, cache):
    """Return a function that builds treadle's token cache, reads a first batch, and returns the number of tokens."""
    from treadle.data.corpus import open_corpus
    from treadle.data.options import DataOptions

    def run():
        corpus = open_corpus("text", DataOptions(train=path, cache=cache), tokenizer, context=2048, seed=0)
        corpus.feed(1).next()
        return len(corpus.train[0].table.tokens)

    return run


def with_datasets(tokenizer, path, cache, *, processes):
    """Return a function that tokenizes the file with `datasets.map`, and returns the number of tokens."""
    import datasets
    import pyarrow.compute as pc

    datasets.disable_progress_bars()

    def tokenize(batch):
        texts = [text + tokenizer.eos_token for text in batch["text"]]
        return tokenizer(texts, return_attention_mask=False, return_token_type_ids=False, verbose=False)

    def run():
        rows = datasets.Dataset.from_json(path, cache_dir=cache)
        rows = rows.map(tokenize, batched=True, remove_columns=["text"], num_proc=processes)
        token_count = 0
        for chunk in rows.data["input_ids"].chunks:
            token_count += pc.sum(pc.list_value_length(chunk)).as_py()
        return token_count

    return run


def measure(method, tokenizer_name, path, cache):
    """Tokenize the file in this process. `method` is "treadle", or how many processes `datasets.map` starts."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    if method == "treadle":
        run = with_treadle(tokenizer, path, cache)
    else:
        run = with_datasets(tokenizer, path, cache, processes=int(method) or None)
    watcher = MemoryWatcher()
    watcher.start()
    start = time.perf_counter()
    tokens = run()
    seconds = time.perf_counter() - start
    watcher.stop()
    return Measurement(seconds=seconds, peak_bytes=watcher.peak_bytes, tokens=tokens)


def measure_in_own_process(method, tokenizer_name, path, cache):
    command = [sys.executable, __file__, "--tokenizer", tokenizer_name, "--measure", method, str(path), str(cache)]
    output = subprocess.check_output(command, text=True)
    last_line = output.splitlines()[-1]
    return Measurement(**json.loads(last_line))


def core_count():
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count()


def print_row(megabytes, label, result):
    speed = f"{result.seconds:.2f} | {megabytes / result.seconds:.1f}"
    print(f"| {megabytes:g} | {label} | {speed} | {result.peak_bytes / 1e6:.0f} | {result.tokens:,} |", flush=True)


def compare(options):
    cores = core_count()
    # Each method has one cache folder, so treadle's second start finds the cache that its first start built.
    methods = {"treadle": "treadle", "treadle, second start": "treadle"}
    if not options.plain:
        methods["datasets.map, threads"] = "0"
        methods[f"datasets.map, {cores} processes"] = str(cores)
    file_name = "text.txt" if options.plain else "text.jsonl"
    print(f"{options.tokenizer}, {cores} cores\n")
    print("| Text (MB) | Method | Seconds | MB/s | Peak memory (MB) | Tokens |")
    print("|---:|---|---:|---:|---:|---:|")
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            path = Path(folder, file_name)
            write_documents(path, megabytes, source=options.text, plain=options.plain)
            for label, method in methods.items():
                cache = Path(folder, f"cache-{method}")
                result = measure_in_own_process(method, options.tokenizer, path, cache)
                print_row(megabytes, label, result)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--text", help="Take the documents' lines from this file. By default the words are made up.")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--plain", action="store_true", help="Write one plain text file, and measure only treadle.")
    parser.add_argument("--scratch", help="Keep the temporary text and caches in this folder.")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        method, path, cache = options.measure
        result = measure(method, options.tokenizer, path, cache)
        print(json.dumps(asdict(result)))
    else:
        compare(options)


if __name__ == "__main__":
    main()
