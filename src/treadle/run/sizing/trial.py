"""Chooses the default micro-batch size on CUDA, by measuring the memory of trial passes over made-up samples."""

import gc
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.data.sample import Example, Sample
from treadle.engine.engine import Engine
from treadle.engine.hardware import out_of_memory
from treadle.engine.randomness import seeded
from treadle.errors import TreadleError
from treadle.model.forward.micro_batcher import MICRO_BATCHES_PER_STAGE, MicroBatcher, ObjectiveBatch
from treadle.model.memory import formula
from treadle.model.objective import Scores, TokenBatch, Unit
from treadle.run.sizing.estimate import MemoryEstimate
from treadle.run.sizing.micro_batch import (
    MOST_TOKENS,
    allowed_size,
    estimated_micro_batch_tokens,
    gpu_activation_bytes,
)

_MOST_TRIALS = 4
_CLOSE_ENOUGH = 1.1  # a trial that allows less growth than this is the last
_TOKEN_IDS = 64  # made-up samples use the ids below this, which every vocabulary has


@dataclass(frozen=True)
class _Measurement:
    fixed_bytes: int  # what stays after the passes: weights, gradients and optimizer state
    micro_batch_bytes: int  # how far the peak was above that


@dataclass(frozen=True)
class _TrialObjective:
    """A stand-in for the task's loss. It has the same unit, which decides how the output head runs."""

    unit: Unit

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        return scores.values.sum() / batch.token_count, {}


def measured_micro_batch_tokens(estimate: MemoryEstimate, engine: Engine, batcher: MicroBatcher) -> int:
    """Return the largest micro-batch size that fits every rank's GPU. All ranks must call this together.

    The trials leave the gradients, the buffers and the random state as they were. The result depends only on the sizes
    of the tensors and of the GPU, and not on what is free at the moment, so the same command always gets the same one.
    """
    largest = MOST_TOKENS * estimate.layout.cp
    if _fits_twice(estimate, largest):
        return largest
    # The formula gives the first trial, with a wide margin, since one rank that runs out of memory ends the run.
    uncompiled_tokens = estimated_micro_batch_tokens(estimate, layer_code="stock")
    tokens = allowed_size(uncompiled_tokens / 2, estimate)
    if tokens == uncompiled_tokens:
        return tokens  # the smallest size only just fits, or does not
    if estimate.layout.size > 1 and engine.mesh.ranks.any(_is_shared(estimate, engine.device)):
        return estimated_micro_batch_tokens(estimate)  # ranks recover from running out of memory only in a real step

    try:
        with seeded(0, engine.device), engine.timers("setup/model", includes_inner=True):
            tokens = _grow_until_full(estimate, engine, batcher, tokens)
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        if estimate.layout.size > 1:
            raise TreadleError(
                f"A GPU ran out of memory in a trial micro-batch of {batcher.budget} tokens. Pass a lower "
                "--micro_batch_tokens."
            ) from None
        # Another program holds some of the memory. If this size is too large as well, the first step halves it.
        tokens = allowed_size(batcher.budget / 2, estimate)
    finally:
        engine.zero_grad()
        engine.release_reserved_memory()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(engine.device)
    if batcher.given_up:
        # The batcher lowers its size to the estimate for uncompiled layers at every start, so a resume would as well.
        return min(tokens, uncompiled_tokens)
    return tokens


def _fits_twice(estimate: MemoryEstimate, tokens: int) -> bool:
    """Return whether the formula leaves so much to spare, even without compiling, that no trial is needed."""
    parts = estimate.micro_batch_bytes(tokens=tokens, scored_tokens=tokens, layer_code="stock")
    return 2 * formula.total_bytes(parts) <= gpu_activation_bytes(estimate, estimate.fixed_bytes, tokens)


def _is_shared(estimate: MemoryEstimate, device: torch.device) -> bool:
    """Return whether other programs hold so much of the GPU's memory that a trial might not fit."""
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) < estimate.hardware.usable_bytes(estimate.layout)


def _grow_until_full(estimate: MemoryEstimate, engine: Engine, batcher: MicroBatcher, tokens: int) -> int:
    """Measure a size, scale it by the memory that is left, and repeat.

    Some of a micro-batch's memory does not grow with its tokens, so scaling up in proportion never overshoots.
    """
    # The first passes compile and check the layers, whose memory depends on what the compiler has cached.
    _measure(estimate, engine, batcher, allowed_size(0, estimate))
    for _ in range(_MOST_TRIALS):
        measured = _measure(estimate, engine, batcher, tokens)
        growth = gpu_activation_bytes(estimate, measured.fixed_bytes, tokens) / measured.micro_batch_bytes
        growth = min(engine.mesh.ranks.gather(growth))
        tokens = allowed_size(batcher.budget * growth, estimate)
        is_nearly_full = 1 <= growth < _CLOSE_ENOUGH
        if is_nearly_full or tokens in (batcher.budget, MOST_TOKENS * estimate.layout.cp):
            break
    return tokens


def _measure(estimate: MemoryEstimate, engine: Engine, batcher: MicroBatcher, tokens: int) -> _Measurement:
    """Run full micro-batches of this many tokens, forward and backward, through every model that trains."""
    objectives = dict.fromkeys(engine.optimizers, _TrialObjective(estimate.task.objective.unit))
    batch = ObjectiveBatch(_made_up_batch(estimate, tokens), objectives, counted=False)
    batcher.budget = tokens
    engine.zero_grad()
    gc.collect()
    torch.cuda.reset_peak_memory_stats(engine.device)
    engine.run(batch)
    # The requested bytes leave out the allocator's rounding, which depends on its history. Only torch's own allocator
    # counts them.
    stats = torch.cuda.memory_stats(engine.device)
    counter = "requested_bytes" if stats["requested_bytes.all.peak"] else "allocated_bytes"
    fixed = stats[f"{counter}.all.current"]
    return _Measurement(fixed_bytes=fixed, micro_batch_bytes=stats[f"{counter}.all.peak"] - fixed)


def _made_up_batch(estimate: MemoryEstimate, tokens: int) -> TokenBatch:
    """Return random samples that fill several micro-batches on each rank, with every token in the loss."""
    layout = estimate.layout
    # Only the second micro-batch runs beside all the gradients. A pipeline would split a smaller batch further.
    micro_batches = 2 if layout.pp == 1 else MICRO_BATCHES_PER_STAGE * layout.pp
    # The samples of a micro-batch have equal lengths, of at most that of the run's longest sample.
    samples_in_one = -(-tokens // max(estimate.task.longest_sample(), _TOKEN_IDS))
    length = tokens // samples_in_one
    generator = np.random.default_rng(0)
    examples = []
    for number in range(layout.dp * layout.replicas * micro_batches * samples_in_one):
        sample = Sample(tokens=generator.integers(0, _TOKEN_IDS, length), scored=np.arange(length) > 0)
        examples.append(Example(number, (sample,)))
    return TokenBatch.of(examples)
