"""Defines `Sample` and `Example`, which hold the token sequences that the data package hands to a task."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, eq=False)
class TokenSet:
    """The tokens that a grammar allows at one position. Positions that allow the same tokens share one such object."""

    bits: bytes  # Token t is in the set if bit t % 8 of byte t // 8 is set.
    size: int

    @classmethod
    def of(cls, bits: bytes) -> "TokenSet":
        return cls(bits, size=int.from_bytes(bits, "little").bit_count())

    def flags(self, vocabulary_size: int) -> NDArray[np.bool_]:
        """Return whether each token of a vocabulary is in the set. The vocabulary may be longer or shorter than it."""
        packed = np.frombuffer(self.bits, np.uint8)
        return np.unpackbits(packed, count=vocabulary_size, bitorder="little").view(np.bool_)


def is_forced(allowed: TokenSet | None) -> bool:
    """Return whether a grammar allows only one token at a position, so that the policy has no choice there."""
    return allowed is not None and allowed.size == 1


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence as the model sees it."""

    tokens: NDArray[np.int64]  # [length]; the ids of an image's tokens are negative
    scored: NDArray[np.bool_]  # [length]; the loss mask. It is false at 0, since nothing predicts the first token
    routing: NDArray[Any] | None = None  # in RL, the experts that the sampler chose for each token but the last
    weights: NDArray[np.float32] | None = None  # [length]; each token's weight in the loss, or None if all are 1
    # In RL under a grammar, the tokens that each scored token was chosen from. None stands for the whole vocabulary.
    allowed: tuple[TokenSet | None, ...] | None = None
    # [length]; for an encoder, which text of a pair each token belongs to. None stands for all zeros.
    token_types: NDArray[np.int64] | None = None

    def scored_weights(self) -> NDArray[np.float32]:
        """Return the loss weight of each scored token."""
        if self.weights is None:
            return np.ones(np.count_nonzero(self.scored), np.float32)
        return self.weights[self.scored]

    def scored_allowed(self) -> tuple[TokenSet | None, ...]:
        """Return the tokens that each scored token was chosen from, also where the sample has no grammar."""
        if self.allowed is None:
            return (None,) * int(self.scored.sum())
        return self.allowed


def whole_text(tokens: ArrayLike, token_types: ArrayLike | None = None) -> Sample:
    """Return a sample for which a classifier or a reward model gives one result. Only its last token is scored."""
    ids = np.asarray(tokens, np.int64)
    types = None if token_types is None else np.asarray(token_types, np.int64)
    return Sample(tokens=ids, scored=np.arange(len(ids)) == len(ids) - 1, token_types=types)


@dataclass(frozen=True, eq=False)
class Example:
    """One of the `batch_size` things in a step: a window, a chat, a preference pair or an RL prompt.

    A prompt is one sample. A pair is two, of which the chosen comes first. A window of pretraining text has one sample
    for each document in it, so that the documents do not see each other. A chat is one sample, or several if the
    template rewrites earlier turns, so that each reply is scored in the context that it is written in. Among chats, a
    document is one example for each of its windows, and all of those have the id of its row.
    """

    id: int  # the row's index in its data set, from 0 (a window's index in pretraining)
    samples: tuple[Sample, ...]
    prompt: str | list[dict[str, Any]] | None = None  # in RL, the prompt as reward functions get it
    columns: dict[str, Any] = field(default_factory=dict)  # the row's columns for the reward functions or the loss
    messages: list[dict[str, Any]] | None = None  # in RL, the conversation that the template made of a string `prompt`
    tools: list[dict[str, Any]] | None = None  # in RL, the schemas of the row's own tools
    is_document: bool = False  # whether it is a window of plain text, which has no prompt and no reply

    @property
    def conversation(self) -> list[dict[str, Any]] | None:
        """In RL, the messages that the prompt's tokens were rendered from, or None if it got no chat template."""
        if isinstance(self.prompt, list):
            return self.prompt
        return self.messages
