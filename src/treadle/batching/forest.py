"""The one batch format: token sequences merged into prefix trees, laid out depth first in one row with no padding.

Depth-first order makes the attention mask a range: token k is attended to by tokens k to `until[k] - 1`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Path:
    """The tokens of one sample that the model must compute, and the positions whose outputs the loss reads."""

    tokens: Ints  # up to the last position that is read
    reads: Ints  # positions whose output is wanted
    targets: Ints  # the token that each of those should predict
    sample: int  # the sample's index in the global batch
    offset: int  # how many outputs the samples before it have


@dataclass(frozen=True)
class Segment:
    """An unbranched part of a tree: tokens `start` to `stop - 1`. Its descendants follow it, up to `until - 1`."""

    start: int
    stop: int
    until: int


@dataclass(frozen=True, eq=False)
class Forest:
    """Packed samples in which a common prefix appears once."""

    tokens: Ints  # [row]
    positions: Ints  # [row]; the position id, which is the token's depth in its tree
    until: Ints  # [row]; where the token's descendants end
    users: Ints  # [row]; how many samples contain the token
    reads: Ints  # [outputs]; where in the row, ascending. A shared token may be read by several samples
    targets: Ints  # [outputs]
    samples: Ints  # [outputs]; which sample of the global batch
    index: Ints  # [outputs]; which output of the global batch

    def __len__(self) -> int:
        return len(self.tokens)

    def segments(self, cuts: Sequence[int] = ()) -> list[Segment]:
        """The row, split at every branch and at `cuts`."""
        bounds = sorted({0, len(self), *cuts, *(np.flatnonzero(np.diff(self.until)) + 1).tolist()})
        return [Segment(start, stop, int(self.until[start])) for start, stop in pairwise(bounds)]

    def reads_between(self, start: int, stop: int) -> slice:
        return slice(*np.searchsorted(self.reads, [start, stop]).tolist())


def concatenate(left: Forest, right: Forest) -> Forest:
    shifted = {**vars(right), "until": right.until + len(left), "reads": right.reads + len(left)}
    return Forest(**{name: np.concatenate([array, shifted[name]]) for name, array in vars(left).items()})


def sort_key(path: Path) -> bytes:
    """Sorting by this key makes neighbours of all paths that have a common prefix."""
    return path.tokens.tobytes()


def common_prefix(left: Path, right: Path) -> int:
    length = min(len(left.tokens), len(right.tokens))
    differences = np.flatnonzero(left.tokens[:length] != right.tokens[:length])
    return int(differences[0]) if len(differences) else length


def shared_tokens(paths: Sequence[Path], grain: int = 1) -> list[int]:
    """For each path, how many tokens it shares with the path before it: a multiple of `grain`, or with 0, none.

    With a `grain` over 1, no segment is a single token. Models decode those with kernels that have no gradient.
    """
    if not grain:
        return [0] * len(paths)
    common = (max(common_prefix(left, right) - 2 * (grain > 1), 0) for left, right in pairwise(paths))
    return [0, *(length - length % grain for length in common)][: len(paths)]


def grow(paths: Sequence[Path], *, grain: int = 1) -> Forest:
    """Build a forest by merging the paths' common prefixes, `grain` tokens at a time. With 0, none is merged."""
    paths = sorted(paths, key=sort_key)
    tokens, positions, until, users = np.zeros((4, sum(len(path.tokens) for path in paths)), np.int64)
    size, reads = 0, []
    places = np.empty(0, np.int64)  # where each token of the latest path lies in the row
    for path, shared in zip(paths, shared_tokens(paths, grain), strict=True):
        start, size = size, size + len(path.tokens) - shared
        tokens[start:size] = path.tokens[shared:]
        positions[start:size] = np.arange(shared, len(path.tokens))
        places = np.concatenate([places[:shared], np.arange(start, size)])
        until[places] = size
        users[places] += 1
        reads.append(places[path.reads])
    order = np.argsort(np.concatenate(reads), kind="stable")
    return Forest(
        tokens=tokens[:size],
        positions=positions[:size],
        until=until[:size],
        users=users[:size],
        reads=np.concatenate(reads)[order],
        targets=np.concatenate([path.targets for path in paths])[order],
        samples=np.concatenate([np.full(len(path.reads), path.sample) for path in paths])[order],
        index=np.concatenate([path.offset + np.arange(len(path.reads)) for path in paths])[order],
    )
