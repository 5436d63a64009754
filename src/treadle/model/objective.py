"""The interface of a loss: the batch and the model outputs that it is given, and what it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from treadle.data.sample import Example, Sample, TokenSet
from treadle.engine.hardware import upload

Unit = Literal["token", "sample", "example"]


@dataclass(frozen=True)
class TokenBatch:
    """A global batch before it is split, with the counts that a loss divides by."""

    examples: Sequence[Example]
    token_count: int  # scored tokens
    example_count: int
    # Extra inputs of the loss, such as advantages: an entry for each scored token, or for each sample.
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    weights: Tensor | None = None  # the data's loss weight for each scored token, or None if all are 1
    allowed: Sequence[TokenSet | None] | None = None  # as in `Sample`, for each scored token of the batch

    @property
    def samples(self) -> list[Sample]:
        """The samples of all examples, in order."""
        return list(chain.from_iterable(example.samples for example in self.examples))

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "TokenBatch":
        """Return the batch of these examples, with its counts, its loss weights and its allowed tokens."""
        samples = list(chain.from_iterable(example.samples for example in examples))
        token_count = sum(int(sample.scored.sum()) for sample in samples)
        weights = None
        if any(sample.weights is not None for sample in samples):
            weights = torch.from_numpy(np.concatenate([sample.scored_weights() for sample in samples]))
        allowed = None
        if any(sample.allowed is not None for sample in samples):
            allowed = list(chain.from_iterable(sample.scored_allowed() for sample in samples))
        return cls(examples, token_count, example_count=len(examples), weights=weights, allowed=allowed)

    def weighted(self, values: Tensor, scores: "Scores") -> Tensor:
        """Return `values`, which has a number for each token of `scores`, multiplied by those tokens' loss weights."""
        if self.weights is None:
            return values
        return values * self.weights[scores.index]

    def sample_weights(self, scores: "Scores") -> Tensor:
        """Return the mean loss weight of the tokens of each sample in `scores`, in the order of `Scores.by_sample`."""
        ones = torch.ones_like(scores.values)
        _, lengths = scores.by_sample(ones)
        _, summed_weights = scores.by_sample(self.weighted(ones, scores))
        return summed_weights / lengths


@dataclass(frozen=True)
class Scores:
    """The model's outputs at some of a batch's scored tokens. They are whole units, in no particular order."""

    # [tokens]; float32 log-probs of the targets, or a reward model's scores. A classifier's logits are [tokens, labels]
    values: Tensor
    targets: Tensor  # [tokens]; the scored token ids
    index: Tensor  # [tokens]; each one's place among the batch's scored tokens, for `columns`
    sample: Tensor  # [tokens]; each one's sample in the batch
    entropy: Tensor | None = None  # [tokens]; in RL only, and without a gradient
    from_logits: Tensor | None = None  # [tokens]; what the objective's `from_logits` gave, with its gradient
    _host_sample: np.ndarray | None = field(default=None, repr=False)  # `sample` on the CPU, to spare a wait

    def by_sample(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the samples that are present, in the batch's order, and the sum of per-token `values` over each."""
        host_sample = self._host_sample
        if host_sample is None:
            host_sample = self.sample.cpu().numpy()
        samples, slots = np.unique(host_sample, return_inverse=True)
        sums = values.new_zeros(len(samples)).index_add(0, upload(slots, values.device), values)
        return upload(samples, values.device), sums


class Objective(Protocol):
    """A loss. The step's loss and metrics are the sums of what `loss` returns for the parts of the batch.

    It may also have any of these:

    - `from_logits(logits, teacher)`: one number for each row of float32 logits. `teacher` has a teacher's, or is None.
      Under a grammar, forbidden tokens have the logit -1e9, and a forced token gets 0 without a call.
    - `reference = True`, for the column `reference`: the starting model's log-probs.
    - `columns`: the names of numeric columns of the data, each of which becomes a column of the batch.
    - `weighted = True`, which says that it applies the data's loss weights. Otherwise data with weights is refused.
    """

    @property
    def unit(self) -> Unit:
        """What the loss must see at once. A part never holds less than a whole token, sample or example (a pair)."""

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this part's share of the loss and of each metric. Each is a sum, divided by a count from `batch`."""
