"""Time the planning of one batch's micro-batches, as the batch grows from 400 rows to 4,096.

    python benchmarks/planning.py

It needs no model. Time in proportion to the rows would give a ratio of 10.2, and the target is at most 15.
"""

import argparse
import statistics
import time
from dataclasses import dataclass

import numpy as np

from treadle.batching.planner import paths_of, plan
from treadle.data.sample import Sample

SMALL_ROW_COUNT = 400
LARGE_ROW_COUNT = 4096
TARGET_RATIO = 15


@dataclass(frozen=True)
class Workload:
    name: str
    rows: list[np.ndarray]  # the tokens of each row
    rows_in_unit: int = 1  # This many neighbouring rows must stay together, as the two of a preference pair do.


def workloads(row_count, budget):
    """Yield a batch of each kind, for micro-batches of `budget` tokens."""
    rng = np.random.default_rng(0)

    def text(length):
        return rng.integers(0, 50_000, size=length)

    def text_of_any_length():
        if rng.random() < 0.1:  # One row in ten is longer than a micro-batch.
            return text(rng.integers(budget, 3 * budget))
        return text(rng.integers(20, 400))

    def replies_to_prompts(prompt_count):
        prompts = [text_of_any_length() for _ in range(prompt_count)]
        rows = []
        for number in range(row_count):
            reply = text(rng.integers(5, 200))
            rows.append(np.concatenate([prompts[number % prompt_count], reply]))
        return rows

    system_prompt = text(100)
    yield Workload("some rows over the budget", [text_of_any_length() for _ in range(row_count)])
    chats = [np.concatenate([system_prompt, text_of_any_length()]) for _ in range(row_count)]
    yield Workload("after one system prompt", chats)
    yield Workload("groups of 8", replies_to_prompts(row_count // 8))
    # Sorting puts the two replies to each prompt side by side.
    yield Workload("pairs", sorted(replies_to_prompts(row_count // 2), key=bytes), rows_in_unit=2)
    yield Workload("short rows", [text(rng.integers(5, 30)) for _ in range(row_count)])
    yield Workload("one row repeated", [system_prompt] * row_count)


def seconds_to_plan(workload, budget, *, calls):
    """Return the mean CPU time of this many calls of the planner."""
    samples = [Sample(tokens, scored=np.arange(len(tokens)) > 0) for tokens in workload.rows]
    paths = paths_of(samples)
    size = workload.rows_in_unit
    units = [paths[first : first + size] for first in range(0, len(paths), size)]
    start = time.process_time()
    for _ in range(calls):
        plan(units, budget)
    return (time.process_time() - start) / calls


def median_seconds(small, large, budget, *, rounds):
    """Return the median time to plan the small batch, and that of the large one."""
    small_seconds = []
    large_seconds = []
    # The two take turns, each for about as long, so that a machine whose speed drifts slows both alike.
    for _ in range(rounds):
        small_seconds.append(seconds_to_plan(small, budget, calls=10))
        large_seconds.append(seconds_to_plan(large, budget, calls=1))
    return statistics.median(small_seconds), statistics.median(large_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--micro_batch_tokens", type=int, default=896, help="Plan micro-batches of this many tokens.")
    parser.add_argument("--rounds", type=int, default=5, help="Time each batch this many times, and take the median.")
    options = parser.parse_args()
    budget = options.micro_batch_tokens
    print(f"{'CPU seconds':28}{SMALL_ROW_COUNT:>8,}{LARGE_ROW_COUNT:>8,}{'ratio':>8}")
    ratios = []
    for small, large in zip(workloads(SMALL_ROW_COUNT, budget), workloads(LARGE_ROW_COUNT, budget), strict=True):
        small_seconds, large_seconds = median_seconds(small, large, budget, rounds=options.rounds)
        ratio = large_seconds / small_seconds
        ratios.append(ratio)
        print(f"{small.name:28}{small_seconds:8.3f}{large_seconds:8.3f}{ratio:8.1f}")
    worst = max(ratios)
    verdict = "met" if worst <= TARGET_RATIO else "missed"
    print(f"The worst ratio is {worst:.1f}: the target of {TARGET_RATIO} is {verdict}")


if __name__ == "__main__":
    main()
