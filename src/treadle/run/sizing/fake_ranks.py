"""What a rank holds of a weightless model, by the real sharding code on a process group whose other ranks are fake."""

import copy

import torch
import torch.distributed as dist
from torch import nn

from treadle.distributed.layout import Layout
from treadle.distributed.mesh import Mesh, local
from treadle.internals.torch import join_fake_ranks
from treadle.model.backbone import Model
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.parallel.placement import place


def held_shares(models: list[Model], layout: Layout, dtype: torch.dtype) -> dict[nn.Parameter, float]:
    """The share of each weight on the fullest rank, which is the first of some pipeline stage."""
    each = (_on_rank(models, layout, dtype, stage * layout.size // layout.pp) for stage in range(layout.pp))
    return max(each, key=lambda shares: sum(weight.nbytes * share for weight, share in shares.items()))


def _on_rank(models: list[Model], layout: Layout, dtype: torch.dtype, rank: int) -> dict[nn.Parameter, float]:
    join_fake_ranks(rank, layout.size)
    try:
        mesh, shares = Mesh(layout), dict[nn.Parameter, float]()
        for model in models:
            place(wrapper := LogProbModel(copy.deepcopy(model)), mesh, dtype)
            held = {name: local(weight).numel() for name, weight in wrapper.model.named_parameters()}
            shares |= {weight: held.get(name, 0) / max(weight.numel(), 1) for name, weight in model.named_parameters()}
        return shares
    finally:
        dist.destroy_process_group()
