"""The device mesh: this rank's coordinates in the layout, its process groups, and its shards of tensors."""

import math
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from treadle.distributed.layout import DIMENSIONS, Layout
from treadle.distributed.ranks import ALONE, Ranks
from treadle.internals.torch import shard_bounds


@dataclass(frozen=True)
class _LinkKind:
    """A kind of message between neighbouring pipeline stages."""

    backward: bool  # whether it is a gradient, going to the earlier stage
    wraps_around: bool  # whether it passes between the last rank and the first, as in an interleaved pipeline


class Mesh:
    """This rank's place among the ranks. `Mesh()` is a single process, and all ranks must build any other together."""

    def __init__(self, layout: Layout | None = None, device: str = "cpu", timeout: timedelta | None = None) -> None:
        self.layout = layout or Layout()
        self.ranks = ALONE
        self.saving_ranks = ALONE  # A checkpoint is written during training, so it needs a group of its own.
        self.devices: DeviceMesh | None = None
        # These are this rank's coordinates.
        self.pp = 0
        self.replica = 0
        self.dp = 0
        self.cp = 0
        self.tp = 0
        # Each of these groups exists only where the layout has its kind of parallelism.
        self.context: dist.ProcessGroup | None = None  # the ranks that split this rank's micro-batches
        self.expert_peers: dist.ProcessGroup | None = None  # the ranks with other experts, which exchange tokens
        self.expert_block: dist.ProcessGroup | None = None  # the ranks whose shards make up this rank's experts
        self.pipeline_ends: dist.ProcessGroup | None = None  # a pipeline's first and last rank, on those two only
        self._pipeline_links: dict[_LinkKind, dist.ProcessGroup] = {}
        self._timeout = timeout
        if layout is not None:
            self._connect(device)

    def _connect(self, device: str) -> None:
        layout = self.layout
        host_backend = "fake" if dist.get_backend() == "fake" else "gloo"  # torch's fake ranks have no sockets.
        self.ranks = Ranks(dist.new_group(backend=host_backend, timeout=self._timeout))
        self.saving_ranks = Ranks(dist.new_group(backend=host_backend, timeout=self._timeout))
        coordinates = [int(coordinate) for coordinate in np.unravel_index(self.ranks.rank, layout.shape)]
        self.pp, self.replica, shard, self.tp = coordinates
        self.dp, self.cp = divmod(shard, layout.cp)

        grid = np.arange(layout.size).reshape(layout.shape)
        groups = [self._own_group(_groups_along(grid, dimension)) for dimension in DIMENSIONS]
        self.devices = DeviceMesh.from_group(groups, device, torch.from_numpy(grid), mesh_dim_names=DIMENSIONS)

        shard_groups = _groups_along(grid, "dp")
        if layout.cp > 1:
            self.context = self._own_group(shard_groups.reshape(-1, layout.cp))
        if layout.ep > 1:
            block_size = layout.shards // layout.ep
            blocks = shard_groups.reshape(-1, layout.ep, block_size)
            self.expert_block = self._own_group(blocks.reshape(-1, block_size))
            self.expert_peers = self._own_group(blocks.swapaxes(1, 2).reshape(-1, layout.ep))
        if layout.pp > 1:
            pipelines = _groups_along(grid, "pp")
            self.pipeline_ends = self._own_group(pipelines[:, [0, -1]])
            # NCCL matches messages by their order alone, so each kind that two ranks exchange has a group to itself.
            for backward in (False, True):
                self._pipeline_links[_LinkKind(backward, wraps_around=False)] = self._own_group(pipelines)
                if layout.interleaved:
                    self._pipeline_links[_LinkKind(backward, wraps_around=True)] = self._own_group(pipelines)

    def _own_group(self, groups: np.ndarray) -> dist.ProcessGroup:
        """Create a process group from each row of ranks, and return the one that this rank belongs to."""
        own_group, _ = dist.new_subgroups_by_enumeration(groups.tolist(), timeout=self._timeout)
        return own_group

    @property
    def data_rank(self) -> int:
        """This rank's data-parallel rank, which says which share of each batch it gets."""
        return self.replica * self.layout.dp + self.dp

    @property
    def data_ranks(self) -> int:
        """The data-parallel world size, which is the number of shares into which each batch is divided."""
        return self.layout.replicas * self.layout.dp

    @property
    def random_stream(self) -> str:
        """The name of this rank's random stream. Tensor-parallel ranks share one, so that they use the same dropout."""
        if self.cp > 0:
            return f"{self.data_rank}.{self.pp}.{self.cp}"
        return f"{self.data_rank}.{self.pp}"

    @property
    def stages(self) -> range:
        """The pipeline stages on this rank."""
        return range(self.pp, self.layout.stages, self.layout.pp)

    def submesh(self, dimension: str) -> DeviceMesh:
        """Return the mesh of the ranks that differ from this one only in one of the `DIMENSIONS`."""
        assert self.devices is not None
        return self.devices[dimension]

    def group(self, dimension: str) -> dist.ProcessGroup:
        """Return the group of the ranks that differ from this one only in one of the `DIMENSIONS`."""
        assert self.devices is not None
        return self.devices.get_group(dimension)

    def rank_of_stage(self, stage: int) -> int:
        """Return the global rank that runs a stage of this rank's pipeline."""
        return dist.get_global_rank(self.group("pp"), stage % self.layout.pp)

    def pipeline_link(self, source: int, target: int) -> dist.ProcessGroup:
        """Return the group over which stage `source` sends to its neighbour, stage `target`."""
        later_stage = max(source, target)
        kind = _LinkKind(backward=target < source, wraps_around=later_stage % self.layout.pp == 0)
        return self._pipeline_links[kind]


def _groups_along(grid: np.ndarray, dimension: str) -> np.ndarray:
    """Return a row for each group of ranks that differ only in this dimension of the grid of all ranks."""
    axis = DIMENSIONS.index(dimension)
    return np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])


@cache
def join_mesh(layout: Layout, device: str, timeout: float) -> Mesh:
    """Return the layout's mesh, which a process builds only once. All ranks of the default group must call this."""
    return Mesh(layout, device, timedelta(seconds=timeout))


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, sharing its memory. An ordinary tensor is returned as it is."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """Return the unsharded tensor. All ranks that hold a shard of it must call this together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_part(full: Tensor, like: Tensor) -> Tensor:
    """Return the part of a whole tensor that lies where this rank's shard of `like` does."""
    if not isinstance(like, DTensor):
        return full
    return full[shard_bounds(like)]


def shard_count(tensor: Tensor) -> int:
    """Return the number of different shards into which a tensor is split."""
    if not isinstance(tensor, DTensor):
        return 1
    dimensions = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in dimensions if not placement.is_replicate())
