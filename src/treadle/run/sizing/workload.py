"""The batches that a run will see, and the micro-batches that the planner will cut from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from treadle.batching.planner import paths_of, plan
from treadle.data.sample import Example, Sample
from treadle.tasks.options import LanguageOptions, is_reinforcement
from treadle.tasks.task import Task

_ASSUMED_LENGTH = 2048
_SURVEYED_STEPS, _SURVEYED_TOKENS = 200, 1_000_000


@dataclass(frozen=True)
class Batches:
    """The run's first batches, as the first data-parallel rank gets them. In RL every reply has its greatest length."""

    steps: list[list[Example]]
    prompt_tokens: int  # RL: the most in one step
    longest: int  # sample, of the whole run


@dataclass(frozen=True)
class Workload:
    """One rank's micro-batches."""

    largest: int
    carried: int  # the most tokens whose keys and values wait for a later chunk
    micro_batches: float  # this and what follows are means over steps
    tokens: float
    repeated: float  # tokens that also run ahead, without gradients


def assumed_length(task: Task[LanguageOptions]) -> int:
    """The length of every sample or prompt, where there is no data to tell."""
    return task.options.data.max_length or min(task.context.corpus.max_length, _ASSUMED_LENGTH)


def survey(task: Task[LanguageOptions], steps: int | None) -> Batches:
    options, corpus, layout = task.options, task.context.corpus, task.context.mesh.layout
    rng, shares = np.random.default_rng(0), layout.dp * layout.replicas
    rollout = options.rollout if is_reinforcement(options) else None

    def made_up(length: int, prompt: np.ndarray) -> Sample:
        tokens = np.concatenate([prompt, rng.integers(0, 2**31, length)])
        return Sample(tokens, np.arange(len(tokens)) >= max(len(prompt), 1))

    def batches() -> Iterator[Sequence[Example]]:
        if corpus.train:
            yield from islice(
                iter(corpus.feed(options.batch_size).next, None), min(steps or _SURVEYED_STEPS, _SURVEYED_STEPS)
            )
        else:
            sides, nothing = range(1 + (corpus.kind == "pair")), np.zeros(0, np.int64)
            rows = range(options.batch_size)
            yield [Example(0, tuple(made_up(assumed_length(task), nothing) for _ in sides)) for _ in rows]

    surveyed, prompt_tokens, tokens, longest = list[list[Example]](), 0, 0, 0
    for batch in batches():
        if rollout:
            prompts = [example.samples[0].tokens for example in batch]
            prompt_tokens = max(prompt_tokens, sum(map(len, prompts[::shares])))
            groups = [[prompt] * rollout.group_size for prompt in prompts]
            batch = [Example(0, (made_up(rollout.max_new_tokens, prompt),)) for prompt in chain(*groups)]
        surveyed.append(list(batch[::shares] if not rollout else batch[: -(-len(batch) // shares)]))
        lengths = [len(sample.tokens) for example in batch for sample in example.samples]
        longest = max(longest, *lengths)
        if (tokens := tokens + sum(lengths)) > _SURVEYED_TOKENS:
            break
    whole_run = not corpus.train or len(surveyed) == steps
    return Batches(surveyed, prompt_tokens, longest if whole_run else max(longest, task.longest_sample()))


def workload(batches: Batches, budget: int, *, by_example: bool, grain: int, cut: bool) -> Workload:
    """`by_example` keeps an example's samples together, as a loss on pairs does."""
    chunks = []
    for examples in batches.steps:
        units = [paths_of(example.samples) for example in examples]
        units = units if by_example else [[path] for path in chain(*units)]
        chunks += plan(units, budget, grain=grain, cut=cut)
    trained = [chunk for chunk in chunks if not chunk.ahead]
    sizes = [chunk.stop - chunk.start for chunk in trained]
    longest, total, steps = batches.longest - 1, sum(sizes), len(batches.steps)
    tokens = max(*sizes, min(longest, budget) if cut else longest)
    carried = max(*(chunk.start for chunk in trained), longest - tokens)
    repeated = sum(chunk.stop - chunk.start for chunk in chunks if chunk.ahead)
    return Workload(tokens, carried, len(trained) / steps, total / steps, repeated / steps)
