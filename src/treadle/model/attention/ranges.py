"""The one description of an attention mask: each key is seen by one range of the queries.

A forest is laid out depth first, so a token's descendants are such a range. So are the samples that share a prefix in
the sampler's cache. Every form of attention derives what it needs from this description.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.batching.forest import Ints
from treadle.engine.hardware import upload

NEVER = 2**31 - 1  # No query has this position. It is the largest number that the kernels can hold.


@dataclass(frozen=True)
class Window:
    """A layer's limit on how far back a query looks: it sees the keys that are fewer than `size` positions before it.

    A key's position is first rounded down to a multiple of `grid`. A sliding window has a grid of 1. Chunked attention,
    as in Llama 4, has a grid that equals `size`.
    """

    size: int
    grid: int = 1

    def rounded(self, key_positions: Ints) -> Ints:
        """Return the positions from which the window is measured."""
        return key_positions // self.grid * self.grid


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyRanges:
    """The attention mask of one forward pass, for all its layers.

    Queries are numbered from 0, in the order of the pass's row. Key k is seen by the queries `first[k]` to
    `until[k] - 1`, unless a layer's `Window` hides it from some of them. A range may reach past either end of the row.
    Every query must see at least one key.
    """

    query_positions: Ints  # [queries]; each query's position in its own text
    key_positions: Ints  # [keys]
    first: Ints  # [keys]
    until: Ints  # [keys]
    # [keys]; where each key lies in a paged cache, which takes no gradients. Without this, key k lies in place k.
    pages: Ints | None = None
    # This says that each query belongs to another sample, so that neighbours share few keys. It only affects speed.
    decoding: bool = False

    def places(self) -> Ints:
        """Return where each key lies in the tensors of keys and values."""
        if self.pages is None:
            return np.arange(len(self.key_positions))
        return self.pages

    def window(self, size: int | None, grid: int = 1) -> Window | None:
        """Return a layer's window, or None if the layer has none or if it hides nothing in this pass."""
        if not size or self.query_positions.max() < size:
            return None
        return Window(size, grid)

    def expiry(self, window: Window | None) -> Ints:
        """Return, for each key, the position from which the window hides it from queries."""
        if window is None:
            return np.full(len(self.key_positions), NEVER)
        return window.rounded(self.key_positions) + window.size

    def mask_function(self, window: Window | None, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function that takes the numbers of queries and of keys, and says which query sees which key."""
        positions = upload(self.query_positions.astype(np.int32), device)
        first = upload(self.first.astype(np.int32), device)
        until = upload(self.until.astype(np.int32), device)
        # This is a tensor even without a window, so that one compiled kernel serves every layer.
        expiry = upload(self.expiry(window).astype(np.int32), device)

        def sees(query: Tensor, key: Tensor) -> Tensor:
            return (first[key] <= query) & (query < until[key]) & (positions[query] < expiry[key])

        return sees


def first_queries(lookahead: Ints) -> Ints:
    """Return the first token of a row that sees each token, if token t also sees the next `lookahead[t]` tokens.

    In some models, the tokens of an image see each other in both directions. All are then seen by the image's first.
    """
    tokens = np.arange(len(lookahead))
    return np.searchsorted(tokens + lookahead, tokens)
