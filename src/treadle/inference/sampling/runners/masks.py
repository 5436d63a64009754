"""Describes a pass over the paged cache in attention's terms: which of its tokens see each page."""

from collections.abc import Sequence

import numpy as np

from treadle.batching.forest import Ints
from treadle.inference.sampling.rows import BatchRow, Span, rows_by_prompt_node
from treadle.model.attention.ranges import KeyRanges, first_queries


def prefill_mask(spans: Sequence[Span], lookahead: Ints | None = None) -> KeyRanges:
    """Describe a prefill. `lookahead` says how many later tokens each token sees, as it does within some images."""
    pages = []
    key_positions = []
    first = []
    until = []
    offset = 0
    for span in spans:
        positions = np.arange(span.stop)
        pages.append(span.row.pages[: span.stop])
        key_positions.append(positions)
        first.append(offset + (positions - span.start).clip(min=0))
        offset += span.length
        until.append(np.full(span.stop, offset))

    all_first = np.concatenate(first)
    if lookahead is not None:
        all_first = first_queries(lookahead)[all_first]
    return KeyRanges(
        query_positions=np.concatenate([span.positions for span in spans]),
        key_positions=np.concatenate(key_positions),
        first=all_first,
        until=np.concatenate(until),
        pages=np.concatenate(pages),
    )


def decoding_mask(rows: Sequence[BatchRow]) -> KeyRanges:
    """Describe a step on the last token of each row. A node is listed once, however many rows share it."""
    rows_by_node = rows_by_prompt_node(rows)
    for number, row in enumerate(rows):
        rows_by_node[row.reply] = range(number, number + 1)

    sizes = np.array([len(node.pages) for node in rows_by_node])
    node_starts = np.array([node.start for node in rows_by_node])
    keys_before_node = sizes.cumsum() - sizes
    return KeyRanges(
        query_positions=np.array([row.request.length - 1 for row in rows]),
        key_positions=np.arange(sizes.sum()) + np.repeat(node_starts - keys_before_node, sizes),
        first=np.repeat([numbers.start for numbers in rows_by_node.values()], sizes),
        until=np.repeat([numbers.stop for numbers in rows_by_node.values()], sizes),
        pages=np.concatenate([node.pages for node in rows_by_node]),
        decoding=True,
    )
