"""The device mesh: this rank's coordinates in the layout, and its process groups."""

from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from treadle.distributed.layout import DIMENSIONS, Layout
from treadle.distributed.ranks import ALONE, Ranks
from treadle.internals.torch import shard_bounds


class Mesh:
    """This rank's place among the ranks. `Mesh()` is a single process. All ranks make any other together."""

    def __init__(self, layout: Layout | None = None, device: str = "cpu", timeout: timedelta | None = None) -> None:
        self.layout = layout or Layout()
        self.ranks = self.saving_ranks = ALONE  # a checkpoint is written while training talks on the other groups
        self.pp = self.replica = self.dp = self.cp = self.tp = 0  # this rank's coordinates
        self.devices: Any = None  # the DeviceMesh
        self.ends: Any = None  # on a pipeline's first and last rank, the group of those two
        self.links: dict[tuple[bool, bool], Any] = {}  # for a pipeline: by (backward, from last to first rank)
        self.context: Any = None  # the ranks that split this one's micro-batches
        self.expert_peers: Any = None  # the ranks that trade tokens with this one, each with other experts
        self.expert_block: Any = None  # the ranks whose shards together are this one's experts
        if layout is None:
            return
        grid = np.arange(layout.size).reshape(layout.shape)
        lines = [np.moveaxis(grid, axis, -1).reshape(-1, size).tolist() for axis, size in enumerate(layout.shape)]

        def own(groups: list[list[int]]) -> Any:
            return dist.new_subgroups_by_enumeration(groups, timeout=timeout)[0]

        host = "fake" if dist.get_backend() == "fake" else "gloo"  # `treadle plan` has fake ranks
        self.ranks, self.saving_ranks = (Ranks(dist.new_group(backend=host, timeout=timeout)) for _ in range(2))
        self.pp, self.replica, shard, self.tp = map(int, np.unravel_index(self.ranks.rank, layout.shape))
        self.dp, self.cp = divmod(shard, layout.cp)
        groups = [own(each) for each in lines]
        self.devices = DeviceMesh.from_group(groups, device, torch.from_numpy(grid), mesh_dim_names=DIMENSIONS)
        shards = np.array(lines[DIMENSIONS.index("dp")])
        if layout.cp > 1:
            self.context = own(shards.reshape(-1, layout.cp).tolist())
        if layout.ep > 1:
            blocks = shards.reshape(len(shards), layout.ep, -1)
            self.expert_block = own(blocks.reshape(-1, blocks.shape[2]).tolist())
            self.expert_peers = own(blocks.swapaxes(1, 2).reshape(-1, layout.ep).tolist())
        if layout.pp > 1:
            self.ends = own([[line[0], line[-1]] for line in lines[0]])
            # NCCL matches messages by their order alone, so each kind that two ranks exchange has a group to itself.
            wraps = (False, True) if layout.interleaved else (False,)
            self.links = {(backward, wrap): own(lines[0]) for backward in (False, True) for wrap in wraps}

    @property
    def share(self) -> int:
        """The index of this rank's share of a batch: its data-parallel rank."""
        return self.replica * self.layout.dp + self.dp

    @property
    def shares(self) -> int:
        return self.layout.replicas * self.layout.dp

    @property
    def stream(self) -> str:
        """Names this rank's random stream. Tensor-parallel ranks share one, since they must draw the same dropout."""
        return f"{self.share}.{self.pp}" + (f".{self.cp}" if self.cp else "")

    @property
    def stages(self) -> range:
        """The pipeline stages on this rank."""
        return range(self.pp, self.layout.stages, self.layout.pp)

    def group(self, dimension: str) -> Any:
        return self.devices.get_group(dimension)

    def holder(self, stage: int) -> int:
        """The rank that has that stage of this rank's pipeline."""
        return dist.get_global_rank(self.group("pp"), stage % self.layout.pp)


@cache
def join_mesh(layout: Layout, device: str, seconds: float) -> Mesh:
    """The layout's mesh, made once for a process. Every rank calls this, once the default process group exists."""
    return Mesh(layout, device, timedelta(seconds=seconds))


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """The unsharded tensor. All ranks that hold a shard call this together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_part(full: Tensor, like: Tensor) -> Tensor:
    """The part of a whole tensor that lies where this rank's shard of `like` does."""
    if not isinstance(like, DTensor):
        return full
    return full[shard_bounds(like)]
