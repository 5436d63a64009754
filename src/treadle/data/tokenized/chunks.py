"""Cuts a long document into chunks whose token ids, when joined, are those of the whole document."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

# A tokenizer needs a hundred times a text's size in memory, and gives one text only one core.
CHUNK_CHARACTERS = 1 << 14
_OVERLAP_CHARACTERS = 128
_TRIES_PER_PATTERN = 64
# These find places to cut, from the safest to the least safe.
_CUT_PATTERNS = (
    re.compile(r"(?<=\w)(?= \w)"),  # before the space between two words
    re.compile(r"(?<=\S)(?=\s)|(?<=\n)(?=\S)|(?<=\w)(?=[^\w\s])"),  # at white space or punctuation
    re.compile(""),  # anywhere
)


@dataclass(slots=True)
class TextChunk:
    """A piece of a document. It repeats the end of the piece before, as many tokenizers treat a text's start apart."""

    text: str
    overlap: int  # how many of its first ids belong to the chunk before
    is_last: bool


def cut_into_chunks(blocks: Iterable[str], ids_of: Callable[[str], list[int]]) -> Iterator[TextChunk]:
    """Yield the chunks of the document that consists of these blocks. `ids_of` tokenizes a text."""
    rest = ""
    overlap = 0
    for block in blocks:
        rest += block
        while len(rest) > 2 * CHUNK_CHARACTERS:
            cut, next_overlap = _find_cut(rest, ids_of)
            yield TextChunk(rest[:cut], overlap=overlap, is_last=False)
            rest = rest[cut - _OVERLAP_CHARACTERS :]
            overlap = next_overlap
    yield TextChunk(rest, overlap=overlap, is_last=True)


def _find_cut(text: str, ids_of: Callable[[str], list[int]]) -> tuple[int, int]:
    """Return a place in the text that no token spans, and the number of ids in the overlap that ends there.

    If a token spans every place that is tried, this returns the last of them.
    """
    search_end = 2 * CHUNK_CHARACTERS - _OVERLAP_CHARACTERS
    for pattern in _CUT_PATTERNS:
        matches = pattern.finditer(text, CHUNK_CHARACTERS, search_end)
        for match in islice(matches, _TRIES_PER_PATTERN):
            cut = match.start()
            ids_before = ids_of(text[cut - _OVERLAP_CHARACTERS : cut])
            ids_across = ids_of(text[cut - _OVERLAP_CHARACTERS : cut + _OVERLAP_CHARACTERS])
            if ids_across[: len(ids_before)] == ids_before:
                return cut, len(ids_before)
    return cut, len(ids_before)
