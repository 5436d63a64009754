"""Prints one example as text, with the tokens that the loss covers marked."""

from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console
from rich.text import Text

from treadle.commands.inspection.printing import escape, print_heading, print_line
from treadle.data.images.keys import images_in, keys_in
from treadle.data.images.reader import images_of
from treadle.data.sample import Example, Sample
from treadle.data.tokenized.preprocessing import Kind

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SHOWN_CHARACTERS = 1200  # of one scored or unscored stretch, or of one column's value
_MIN_OMITTED_CHARACTERS = 100  # to omit fewer would save too little space


def print_example(console: Console, example: Example, kind: Kind, tokenizer: "PreTrainedTokenizerBase") -> None:
    """Print each sample of the example, and then its images and columns."""
    if kind == "labelled":  # A classifier reads its text whole, so no part of it is marked.
        samples = [replace(sample, scored=np.zeros_like(sample.scored), weights=None) for sample in example.samples]
        example = replace(example, samples=tuple(samples))
    for index, sample in enumerate(example.samples):
        print_heading(console, _title(example, index, kind))
        console.print(_with_loss_marked(sample, tokenizer), soft_wrap=True)
    images = images_of(tokenizer)
    if images:
        for key in images_in(example.samples[0].tokens):
            image = images.store.known[key]
            width, height = image.size
            print_line(console, f"  image: {image.path or 'in the row'}, {width} by {height} pixels", style="cyan")
    for name, value in example.columns.items():
        holds_image = isinstance(value, str) and keys_in(value)
        if not holds_image:
            print_line(console, f"  {name} = {_shorten(repr(value))}", style="cyan")


def _title(example: Example, index: int, kind: Kind) -> str:
    """Return the heading of the example's sample with this index."""
    title = f"Example {example.id}"
    if kind == "pair":
        title += ", chosen" if index == 0 else ", rejected"
    elif kind == "chat" and example.is_document:
        title += ", a window of a document"
    elif len(example.samples) > 1:
        title += f", part {index + 1} of {len(example.samples)}"
    sample = example.samples[index]
    title += f": {len(sample.tokens):,} tokens"
    if sample.scored.any():
        title += f", {sample.scored.sum():,} scored, shown in ⟦ ⟧"
    if sample.weights is not None:
        weights = [f"{weight:g}" for weight, _ in groupby(sample.scored_weights())]
        title += f", with the loss weights {', '.join(weights)}"
    return title


def _with_loss_marked(sample: Sample, tokenizer: "PreTrainedTokenizerBase") -> Text:
    """Return the sample's text, with each scored stretch in green and in brackets."""
    text = Text()
    end = 0
    decoded_before = ""
    for is_scored, flags in groupby(sample.scored):
        end += len(list(flags))
        # Decoding a stretch alone would lose its leading space in many tokenizers.
        decoded = _decode(sample.tokens[:end].tolist(), tokenizer)
        stretch = escape(_shorten(decoded[len(decoded_before) :]))
        if is_scored:
            text.append(f"⟦{stretch}⟧", style="green")
        else:
            text.append(stretch, style="dim")
        decoded_before = decoded
    return text


def _decode(tokens: list[int], tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return the text of the tokens, with a count in place of each run of image tokens."""
    pieces = []
    for is_image, group in groupby(tokens, key=lambda token: token < 0):
        run = list(group)
        if is_image:
            pieces.append(f"[{len(run)} image tokens]")
        else:
            pieces.append(tokenizer.decode(run, clean_up_tokenization_spaces=False))
    return "".join(pieces)


def _shorten(text: str) -> str:
    """Return a long text with a count of characters in place of its middle."""
    omitted = len(text) - _SHOWN_CHARACTERS
    if omitted <= _MIN_OMITTED_CHARACTERS:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]} … {omitted:,} characters … {text[-half:]}"
