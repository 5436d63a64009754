"""Works out on the host what the attention kernels are to read in one forward pass.

The *table* lists pages in the order of their positions. A run of it is given by an offset: the page of position `p` is
`table[offset + p]`. A *tile* is a few neighbouring tokens of the pass, and a run of keys that they all attend to.

A prefill consists of tiles alone. In a decoding step, tiles cover the shared prefixes, and the pieces of rows that are
too long for one program. Each tile gives its rows one *part* of their result. What no tile covers is the row's *tail*.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from treadle.batching.forest import Ints
from treadle.engine.hardware import upload
from treadle.inference.sampling.pages import Pages
from treadle.inference.sampling.prefix_cache import CacheNode
from treadle.inference.sampling.rows import BatchRow, Span, rows_by_prompt_node

MIN_SHARED = 64  # A shorter prefix is read along with what follows it.
_MIN_PIECE = 256
_MAX_TAIL_PIECES = 3  # A tail that is longer than so many pieces is cut into tiles.

# These are the rows of `PassPlan.inputs`. After an image, the position id that the model gets may differ from the
# position, which is a plain count of the tokens.
TOKEN_IDS = 0
POSITIONS = 1
POSITION_IDS = 2


class KernelTile(NamedTuple):
    first_token: int  # in the pass
    tokens: int
    offset: int
    start: int  # The keys have the positions from `start` to `stop`.
    stop: int
    part: int


@dataclass(frozen=True)
class Tiling:
    """The sizes that suit a model and a device."""

    tokens: int  # in a tile, at most
    programs: int  # the number of tiles or rows that keeps the device busy
    lean: bool = False  # whether the kernels take their smallest blocks, for a GPU with little shared memory


@dataclass(frozen=True)
class PassPlan:
    """The inputs of one forward pass, and the work of its attention kernels."""

    inputs: Tensor  # [3, tokens]
    table: Tensor
    tiles: Tensor  # [tiles, 6], as `KernelTile`
    tile_count: Tensor  # [1]
    new_pages: Tensor | None = None  # of a prefill: [tokens], where they are cached
    last_seen: Tensor | None = None  # of a prefill: [tokens], the position of the last key that each sees
    tails: Tensor | None = None  # of a step: [tokens, 3], each row's offset, its tail's start and its number of parts

    @property
    def length(self) -> int:
        return self.inputs.shape[1]

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: upload(tensor, device) for name, tensor in self._tensors().items()})

    def of_fillers(self, table_size: int, scratch_page: int) -> "PassPlan":
        """Return a step of as many rows, which are all fillers. It has room for any table of up to that size."""
        assert self.tails is not None
        tile_room = self.length * max_parts(self.length) if len(self.tiles) else 0
        return PassPlan(
            inputs=torch.zeros_like(self.inputs),
            table=self.table.new_full((table_size,), scratch_page),
            tiles=self.tiles.new_zeros(tile_room, len(KernelTile._fields)),
            tile_count=torch.zeros_like(self.tile_count),
            tails=torch.zeros_like(self.tails),
        )

    def fill(self, other: "PassPlan") -> None:
        """Take the other plan's values in place, so that a CUDA graph sees them."""
        for name, tensor in other._tensors().items():
            getattr(self, name)[: len(tensor)].copy_(tensor, non_blocking=True)

    def _tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def padded_rows(rows: int) -> int:
    """Return the size of the step that serves this many rows: 8, 16, 32, 48, 64, 96, 128, 192 and so on."""
    if rows <= 8:
        return 8
    quarter = 1 << ((rows - 1).bit_length() - 2)  # of the next power of two
    unit = max(16, quarter)
    return math.ceil(rows / unit) * unit


def max_parts(rows: int) -> int:
    """Return how many parts each row's result may have, in a step of this size."""
    return min(16, max(4, 4096 // rows))


def plan_prefill(spans: Sequence[Span], tiling: Tiling, lookahead: Ints | None = None) -> PassPlan:
    """Plan a prefill. `lookahead` says how many later tokens each token sees, as it does within some images."""
    tokens = np.concatenate([span.tokens for span in spans])
    positions = np.concatenate([span.positions for span in spans])
    last_seen = positions if lookahead is None else positions + lookahead

    builder = _PlanBuilder()
    span_start = 0
    for span in spans:
        offset = builder.list_pages([span.row.pages[: span.stop]], start=0)
        span_stop = span_start + span.length
        for first_token in range(span_start, span_stop, tiling.tokens):
            count = min(tiling.tokens, span_stop - first_token)
            key_stop = int(last_seen[first_token + count - 1]) + 1
            builder.tiles.append(KernelTile(first_token, count, offset, start=0, stop=key_stop, part=0))
        span_start = span_stop

    plan = builder.plan(np.stack([tokens, positions, positions]))
    new_pages = np.concatenate([span.pages for span in spans])
    return replace(plan, new_pages=torch.from_numpy(new_pages), last_seen=torch.from_numpy(last_seen))


def plan_step(
    rows: Sequence[BatchRow], tiling: Tiling, scratch_page: int, shifts: Sequence[int] | None = None
) -> PassPlan:
    """Plan a decoding step. The plan holds for as many steps as the rows have pages.

    Fillers round the number of rows up, and write to `scratch_page`. `shifts` has how far each row's position id is
    from its position.
    """
    size = padded_rows(len(rows))
    sharing = rows_by_prompt_node(rows)
    planner = _StepPlanner(tiling, parts=max_parts(size), piece=_piece_length(rows, sharing, tiling))
    planner.builder.list_pages([np.array([scratch_page])], start=0)  # A filler's offset and position are 0.

    tail_after: dict[CacheNode | None, _Tail] = {}
    for node, numbers in sharing.items():
        tail = tail_after.get(node.parent, _NO_TAIL).followed_by(node)
        if len(numbers) > 1 and node.stop - tail.start >= MIN_SHARED:
            tail = planner.cover_prefix(tail, numbers, stop=node.stop)
        tail_after[node] = tail

    inputs = []
    tails = []
    for number, row in enumerate(rows):
        position = row.request.length - 1
        shift = shifts[number] if shifts else 0
        tail = tail_after[row.prompt_nodes[-1]].followed_by(row.reply)
        inputs.append((row.request.tokens[-1], position, position + shift))
        tails.append(planner.finish_row(tail, number, position))
    fillers = [(0, 0, 0)] * (size - len(rows))
    plan = planner.builder.plan(np.array(inputs + fillers).T.copy())
    return replace(plan, tails=torch.from_numpy(np.array(tails + fillers)))


def _piece_length(rows: Sequence[BatchRow], sharing: dict[CacheNode, range], tiling: Tiling) -> int:
    """Return the number of keys in a tile that spreads the step's work over all of the device."""
    keys_read = sum(len(row.reply.pages) for row in rows)
    for node, numbers in sharing.items():
        keys_read += len(node.tokens) * math.ceil(len(numbers) / tiling.tokens)
    return max(_MIN_PIECE, keys_read // tiling.programs)


@dataclass(slots=True)
class _Tail:
    """The keys of a row, up to some node, that no tile covers."""

    start: int
    pages: list[Pages]
    parts_before: int  # the parts that tiles give the row for its keys before `start`

    def followed_by(self, node: CacheNode) -> "_Tail":
        return _Tail(self.start, [*self.pages, node.pages], self.parts_before)


_NO_TAIL = _Tail(start=0, pages=[], parts_before=0)


class _StepPlanner:
    """Cuts runs of keys into tiles of about `piece` keys, and gives no row more than `parts` of them."""

    def __init__(self, tiling: Tiling, *, parts: int, piece: int) -> None:
        self.builder = _PlanBuilder()
        self._tiling = tiling
        self._parts = parts
        self._piece = piece

    def cover_prefix(self, tail: _Tail, rows: range, stop: int) -> _Tail:
        """Cover the tail that these rows share with tiles, if they have a part left. Return what remains of it."""
        parts_left = self._parts - tail.parts_before
        if parts_left == 0:
            return tail
        offset = self.builder.list_pages(tail.pages, start=tail.start)
        max_pieces = max(1, parts_left // 2)  # The other half is for the keys that follow.
        parts = self._add_tiles(tail, rows, offset=offset, stop=stop, max_pieces=max_pieces)
        return _Tail(start=stop, pages=[], parts_before=parts)

    def finish_row(self, tail: _Tail, row: int, position: int) -> tuple[int, int, int]:
        """List a row's own keys, and cut them into tiles if they are many. Return its entry in `PassPlan.tails`."""
        offset = self.builder.list_pages(tail.pages, start=tail.start)
        parts_left = self._parts - tail.parts_before
        if parts_left == 0 or position - tail.start <= _MAX_TAIL_PIECES * self._piece:
            return offset, tail.start, tail.parts_before
        parts = self._add_tiles(tail, range(row, row + 1), offset=offset, stop=position, max_pieces=parts_left)
        return offset, position, parts

    def _add_tiles(self, tail: _Tail, rows: range, *, offset: int, stop: int, max_pieces: int) -> int:
        """Add tiles for these rows and the tail's keys up to `stop`. Return how many parts the rows then have."""
        keys = stop - tail.start
        pieces = min(max_pieces, math.ceil(keys / self._piece))
        piece_length = math.ceil(keys / pieces)
        part = tail.parts_before
        for piece_start in range(tail.start, stop, piece_length):
            piece_stop = min(piece_start + piece_length, stop)
            for first_row in rows[:: self._tiling.tokens]:
                count = min(self._tiling.tokens, rows.stop - first_row)
                self.builder.tiles.append(KernelTile(first_row, count, offset, piece_start, piece_stop, part))
            part += 1
        return part


class _PlanBuilder:
    """Collects a plan's table and tiles."""

    def __init__(self) -> None:
        self.tiles: list[KernelTile] = []
        self._pages: list[Pages] = []
        self._table_size = 0

    def list_pages(self, pages: Sequence[Pages], *, start: int) -> int:
        """Add the pages of the positions from `start` on to the table, and return their offset."""
        offset = self._table_size - start
        self._pages += pages
        self._table_size += sum(map(len, pages))
        return offset

    def plan(self, inputs: Ints) -> PassPlan:
        tiles = np.array(self.tiles, dtype=np.int64).reshape(-1, len(KernelTile._fields))
        return PassPlan(
            inputs=torch.from_numpy(inputs),
            table=torch.from_numpy(np.concatenate(self._pages)),
            tiles=torch.from_numpy(tiles),
            tile_count=torch.from_numpy(np.array([len(tiles)])),
        )
