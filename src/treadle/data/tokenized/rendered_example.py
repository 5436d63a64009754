"""Defines `RenderedExample`, which is a row between the chat template and the tokenizer."""

import pickle
from dataclasses import dataclass, fields
from typing import Any

from treadle.data.formats.items import Tokens
from treadle.data.formats.messages import Message, Tools
from treadle.data.formats.passages import MaskedText


@dataclass(frozen=True)
class ExampleImages:
    """The images of an example, from which the ids of their tokens are made when the example is read."""

    placeholder: int  # the id that the tokenizer gives every token of an image
    counts: list[list[int]]  # each image's key and number of tokens, in order


@dataclass(frozen=True)
class Extras:
    """What an example holds beside its tokens."""

    prompt: str | list[Message] | None  # in RL, the prompt as reward functions get it; for a classifier, its text
    columns: dict[str, Any]  # the row's columns for the reward functions or the loss
    images: ExampleImages | None = None
    messages: list[Message] | None = None  # the conversation that the template made of a string `prompt`
    tools: Tools = None  # in RL, the row's own tools
    token_types: list[int] | None = None  # for an encoder, which text of a pair each token belongs to

    def to_stored(self) -> list[Any]:
        """Return the form that the token cache stores, and that the digest in a checkpoint covers."""
        images = None
        if self.images:
            images = [self.images.placeholder, self.images.counts]
        if self.token_types:
            return [self.prompt, self.columns, images, self.messages, self.tools, self.token_types]
        if self.messages or self.tools:
            return [self.prompt, self.columns, images, self.messages, self.tools]
        if images:
            return [self.prompt, self.columns, images]
        return [self.prompt, self.columns]

    @classmethod
    def from_stored(cls, stored: list[Any]) -> "Extras":
        """Reverse `to_stored`."""
        padding = [None] * (len(fields(cls)) - len(stored))
        prompt, columns, stored_images, messages, tools, token_types = stored + padding
        images = None
        if stored_images:
            placeholder, counts = stored_images
            images = ExampleImages(placeholder=placeholder, counts=counts)
        return cls(
            prompt=prompt, columns=columns, images=images, messages=messages, tools=tools, token_types=token_types
        )


@dataclass
class RenderedExample:
    """An example that is ready for the tokenizer. A long document comes as several of these, which are its chunks."""

    id: int  # the row's index in its source
    where: str  # such as "train.jsonl, line 37"
    parts: list[MaskedText | Tokens]  # each part becomes at least one sample
    extras: Extras | None = None
    is_split: bool = False  # whether the replies of one conversation needed more than one text
    is_document: bool = False  # whether it is a document, or a chunk of one
    overlap: int = 0  # how many of a chunk's first ids repeat the end of the chunk before
    is_last_chunk: bool = True
    weight: float = 1.0  # the row's weight in the loss, by which those of its replies are multiplied

    @property
    def has_images(self) -> bool:
        return self.extras is not None and self.extras.images is not None

    def size(self) -> int:
        """Return roughly its size in bytes.

        This decides where the blocks of a stream end, so the resume of a stored run depends on the exact figure.
        """
        size = 0
        for part in self.parts:
            if isinstance(part, MaskedText):
                size += len(part.text)
            else:
                size += len(part.ids)
        if self.extras:
            size += len(pickle.dumps(tuple(self.extras.to_stored())))
        return size
