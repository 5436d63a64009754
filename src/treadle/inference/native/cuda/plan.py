"""What the attention kernels are to read in one forward pass, worked out on the host.

A table lists pages in the order of their positions. A run of it is given by an offset: the page of position `p` is
`table[offset + p]`. A tile is a few neighbouring tokens and a run of keys that they all attend to.

A prefill is tiles alone. In a decoding step, tiles cover the shared prefixes, and the pieces of rows that are too
long for one program. Each gives its rows one part of their result. What no tile covers is the row's tail.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from treadle.engine.hardware import upload
from treadle.inference.native.cache import Pages
from treadle.inference.native.prefixes import Prefix
from treadle.inference.native.scheduler import Slot, Span

LEAST_SHARED = 64  # a shorter prefix is read along with what follows it
_LEAST_PIECE = 256


class Tile(NamedTuple):
    first: int  # token of the pass
    tokens: int
    offset: int
    start: int  # the keys' positions
    stop: int
    part: int


@dataclass(frozen=True)
class Tiling:
    """The sizes that suit a model and a device."""

    tokens: int  # in a tile, at most
    programs: int  # the tiles or rows that keep the device busy
    lean: bool = False  # whether the kernels take their smallest blocks, for a GPU with little shared memory


@dataclass(frozen=True)
class Plan:
    inputs: Tensor  # [2, tokens]: their ids and positions
    table: Tensor
    tiles: Tensor  # [tiles, 6], as `Tile`
    tile_count: Tensor  # [1]
    pages: Tensor | None = None  # of a prefill: [tokens], where they are cached
    tails: Tensor | None = None  # of a step: [tokens, 3], each row's offset, its tail's start and its number of parts

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: upload(tensor, device) for name, tensor in self._tensors().items()})

    def of_fillers(self, pages: int, scratch: int) -> "Plan":
        """Return a step of as many rows, which are all fillers. It has room for any table of up to `pages` pages."""
        assert self.tails is not None
        rows = self.inputs.shape[1]
        tiles = rows * most_parts(rows) if len(self.tiles) else 0
        return Plan(
            inputs=torch.zeros_like(self.inputs),
            table=self.table.new_full((pages,), scratch),
            tiles=self.tiles.new_zeros(tiles, 6),
            tile_count=torch.zeros_like(self.tile_count),
            tails=torch.zeros_like(self.tails),
        )

    def fill(self, other: "Plan") -> None:
        """Take the other's values in place, so that a CUDA graph sees them."""
        for name, tensor in other._tensors().items():
            getattr(self, name)[: len(tensor)].copy_(tensor, non_blocking=True)

    def _tensors(self) -> dict[str, Tensor]:
        return {each.name: tensor for each in fields(self) if (tensor := getattr(self, each.name)) is not None}


def bucket(rows: int) -> int:
    """The rows of the step that serves this many: 8, 16, 32, 48, 64, 96, 128, 192 and so on."""
    unit = 8 if rows <= 8 else max(16, 1 << ((rows - 1).bit_length() - 2))
    return -(-rows // unit) * unit


def most_parts(rows: int) -> int:
    return min(16, max(4, 4096 // rows))


def of_prefill(spans: Sequence[Span], tiling: Tiling) -> Plan:
    builder, first = _Builder(), 0
    tokens, positions, pages = [], [], []
    for row, start, stop in spans:
        held = row.pages[:stop]
        offset = builder.list_pages([held], 0)
        for low in range(start, stop, tiling.tokens):
            high = min(low + tiling.tokens, stop)
            builder.tiles.append(Tile(first + low - start, high - low, offset, 0, high, 0))
        first += stop - start
        tokens += row.decoding.all_tokens[start:stop]
        positions.append(np.arange(start, stop))
        pages.append(held[start:])
    plan = builder.plan(np.stack([np.array(tokens), np.concatenate(positions)]))
    return replace(plan, pages=torch.from_numpy(np.concatenate(pages)))


def of_step(rows: Sequence[Slot], tiling: Tiling, scratch: int) -> Plan:
    """It holds for as many steps as the rows have pages. Fillers round them up, and write to the page `scratch`."""
    size, users = bucket(len(rows)), _users(rows)
    parts = most_parts(size)
    work = sum(len(row.own) for row in rows)
    work += sum((prefix.stop - prefix.start) * -(-count // tiling.tokens) for prefix, (_, _, count) in users.items())
    piece = max(_LEAST_PIECE, work // tiling.programs)
    builder = _Builder()
    builder.list_pages([np.array([scratch])], 0)  # a filler's offset and position are 0

    def cover(first: int, count: int, offset: int, start: int, stop: int, used: int, most: int) -> int:
        """Add tiles for these rows and keys, in at most `most` pieces. Gives the parts that the rows then have."""
        length = -(-(stop - start) // min(most, -(-(stop - start) // piece)))
        for low in range(start, stop, length):
            for row in range(first, first + count, tiling.tokens):
                tokens = min(tiling.tokens, first + count - row)
                builder.tiles.append(Tile(row, tokens, offset, low, min(low + length, stop), used))
            used += 1
        return used

    # After each prefix: the first position that no tile covers, the pages from there on, and the parts so far.
    left: dict[Prefix | None, tuple[int, list[Pages], int]] = {None: (0, [], 0)}
    for prefix, (parent, first, count) in users.items():
        start, pages, used = left[parent]
        assert prefix.pages is not None
        pages = [*pages, prefix.pages]
        if count > 1 and prefix.stop - start >= LEAST_SHARED and used < parts:
            offset = builder.list_pages(pages, start)
            used = cover(first, count, offset, start, prefix.stop, used, max(1, (parts - used) // 2))
            start, pages = prefix.stop, []
        left[prefix] = start, pages, used

    columns = []
    for number, row in enumerate(rows):
        start, pages, used = left[row.path[-1] if row.path else None]
        offset, position = builder.list_pages([*pages, row.own], start), row.length - 1
        if position - start > 3 * piece and used < parts:
            used, start = cover(number, 1, offset, start, position, used, parts - used), position
        columns.append((row.decoding.tokens[-1], position, offset, start, used))
    table = np.zeros((size, 5), dtype=np.int64)
    table[: len(rows)] = columns
    return replace(builder.plan(table[:, :2].T.copy()), tails=torch.from_numpy(table[:, 2:].copy()))


def _users(rows: Sequence[Slot]) -> dict[Prefix, tuple[Prefix | None, int, int]]:
    """Each prefix after its parent, with that parent, its first row and its number of rows, which are neighbours."""
    users: dict[Prefix, tuple[Prefix | None, int, int]] = {}
    for number, row in enumerate(rows):
        parent = None
        for prefix in row.path:
            first = users[prefix][1] if prefix in users else number
            users[prefix], parent = (parent, first, number - first + 1), prefix
    return users


class _Builder:
    def __init__(self) -> None:
        self.tiles: list[Tile] = []
        self._pages: list[Pages] = []
        self._listed = 0

    def list_pages(self, pages: Sequence[Pages], start: int) -> int:
        """Add the pages of the positions from `start` on to the table, and give their offset."""
        offset = self._listed - start
        self._pages += pages
        self._listed += sum(map(len, pages))
        return offset

    def plan(self, inputs: np.ndarray) -> Plan:
        tiles = np.array(self.tiles, dtype=np.int64).reshape(-1, 6)
        return Plan(*map(torch.from_numpy, (inputs, np.concatenate(self._pages), tiles, np.array([len(tiles)]))))
