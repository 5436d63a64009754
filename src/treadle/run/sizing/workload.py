"""The batches that a run will see, and the micro-batches that the planner will cut from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from treadle.batching.planner import Chunk, paths_of, plan
from treadle.data.sample import Example, Sample
from treadle.run.sizing.estimate import MemoryEstimate
from treadle.tasks.options import LanguageOptions, is_reinforcement
from treadle.tasks.task import Task

_ASSUMED_LENGTH = 2048
_SURVEYED_STEPS = 200
_SURVEYED_TOKENS = 1_000_000


@dataclass(frozen=True)
class FirstBatches:
    """The run's first batches, as the first data-parallel rank gets them. In RL every reply has its greatest length."""

    batches: list[list[Example]]
    prompt_tokens: int  # in RL, the most that one batch has
    longest_sample: int  # of the whole run


@dataclass(frozen=True)
class StepWork:
    """What one rank computes in an average step."""

    micro_batches: float
    tokens: float
    scored_tokens: float
    attended_keys: float  # the sum, over the tokens, of how many keys each attends to
    prefill_tokens: float  # those of a long sample's earlier chunks, which run once more, without gradients


@dataclass(frozen=True)
class RankWorkload:
    """One rank's micro-batches."""

    largest_micro_batch: int  # in tokens
    carried_tokens: int  # the most tokens whose keys and values wait for a later chunk
    accumulates: bool  # whether any step has several micro-batches
    step: StepWork


def assumed_length(task: Task[LanguageOptions]) -> int:
    """Return the length that every sample or prompt is taken to have, where there is no data to tell."""
    return task.options.data.max_length or min(task.context.corpus.max_length, _ASSUMED_LENGTH)


def survey_batches(task: Task[LanguageOptions], steps: int | None) -> FirstBatches:
    """Read the first batches of a run that has this many steps, or an unknown number."""
    options = task.options
    layout = task.context.mesh.layout
    data_ranks = layout.dp * layout.replicas
    generator = np.random.default_rng(0)
    batches: list[list[Example]] = []
    prompt_tokens = 0
    longest = 0
    surveyed_tokens = 0
    for batch in _first_batches(task, steps, generator):
        if is_reinforcement(options):
            prompts = [example.samples[0].tokens for example in batch]
            prompt_tokens = max(prompt_tokens, sum(len(prompt) for prompt in prompts[::data_ranks]))
            examples = _made_up_rollouts(prompts, options.rollout.group_size, options.rollout.max_new_tokens, generator)
            batches.append(examples[: math.ceil(len(examples) / data_ranks)])  # a group stays on one rank
        else:
            examples = list(batch)
            batches.append(examples[::data_ranks])
        for sample in chain.from_iterable(example.samples for example in examples):
            longest = max(longest, len(sample.tokens))
            surveyed_tokens += len(sample.tokens)
        if surveyed_tokens > _SURVEYED_TOKENS:
            break
    if task.context.corpus.train and len(batches) != steps:  # a later batch may have a longer sample
        longest = max(longest, task.longest_sample())
    return FirstBatches(batches, prompt_tokens=prompt_tokens, longest_sample=longest)


def _first_batches(
    task: Task[LanguageOptions], steps: int | None, generator: np.random.Generator
) -> Iterator[Sequence[Example]]:
    """Yield the data's first batches, or a single made-up one if the run has no data."""
    corpus = task.context.corpus
    batch_size = task.options.batch_size
    if corpus.train:
        feed = corpus.feed(batch_size)
        for _ in range(min(steps or _SURVEYED_STEPS, _SURVEYED_STEPS)):
            yield feed.next()
        return
    samples_in_an_example = 2 if corpus.kind == "pair" else 1
    no_prompt = np.zeros(0, np.int64)
    examples = []
    for number in range(batch_size):
        samples = [_made_up_sample(no_prompt, assumed_length(task), generator) for _ in range(samples_in_an_example)]
        examples.append(Example(number, tuple(samples)))
    yield examples


def _made_up_rollouts(
    prompts: Sequence[np.ndarray], group_size: int, reply_tokens: int, generator: np.random.Generator
) -> list[Example]:
    rollouts = []
    for number, prompt in enumerate(prompts):
        for _ in range(group_size):
            rollouts.append(Example(number, (_made_up_sample(prompt, reply_tokens, generator),)))
    return rollouts


def _made_up_sample(prompt: np.ndarray, reply_tokens: int, generator: np.random.Generator) -> Sample:
    """Return the prompt with a random reply, which shares no prefix with any other."""
    tokens = np.concatenate([prompt, generator.integers(0, 2**31, reply_tokens)])
    return Sample(tokens, scored=np.arange(len(tokens)) >= max(len(prompt), 1))


def workload_of(survey: FirstBatches, estimate: MemoryEstimate, micro_batch_tokens: int) -> RankWorkload:
    """Cut the surveyed batches into micro-batches, with the planner that the run uses."""
    chunks: list[Chunk] = []
    for examples in survey.batches:
        units = [paths_of(example.samples) for example in examples]
        if estimate.task.objective.unit != "example":  # only a loss on pairs keeps an example's samples together
            units = [[path] for path in chain.from_iterable(units)]
        chunks += plan(
            units,
            micro_batch_tokens,
            prefix_block_size=estimate.capabilities.prefix_block_size,
            cut=estimate.cuts_samples,
        )
    trained = [chunk for chunk in chunks if not chunk.prefill]

    steps = len(survey.batches)
    step = StepWork(
        micro_batches=len(trained) / steps,
        tokens=sum(chunk.size for chunk in trained) / steps,
        scored_tokens=sum(chunk.outputs.stop - chunk.outputs.start for chunk in trained) / steps,
        attended_keys=sum(_attended_keys(chunk) for chunk in trained) / steps,
        prefill_tokens=sum(chunk.size for chunk in chunks if chunk.prefill) / steps,
    )
    longest = survey.longest_sample - 1  # a sample's last token is only a target
    longest_chunk = min(longest, micro_batch_tokens) if estimate.cuts_samples else longest
    largest = max(longest_chunk, *(chunk.size for chunk in trained))
    carried = max(longest - largest, *(chunk.start for chunk in trained))
    return RankWorkload(
        largest_micro_batch=largest, carried_tokens=carried, accumulates=len(trained) > steps, step=step
    )


def _attended_keys(chunk: Chunk) -> int:
    return int(chunk.forest.positions[chunk.start : chunk.stop].sum()) + chunk.size
