"""Expert parallelism: tokens travel to the ranks that hold their experts, and none is dropped.

A stack is a module of `transformers` that keeps all of a layer's experts in weights of [experts, ...]. It is sharded
over the data-parallel ranks exactly as FSDP would shard it, so checkpoints and optimizers see no difference. But it is
never gathered whole: at most over the neighbouring ranks that share one block of experts.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from treadle.distributed.exchange import all_to_all, gather_shards
from treadle.distributed.layout import Layout
from treadle.distributed.mesh import Mesh
from treadle.engine.working_copies import matmul_dtype, trainable_working_copy
from treadle.model.experts.adapters import ExpertStack, adapted_experts, unwrapped
from treadle.model.experts.grouped import is_expert_stack
from treadle.model.replacing import Change, change_forward, changes_of


def stacks_of(module: nn.Module) -> list[ExpertStack]:
    """Return the stacks of experts inside a module."""
    return [child for child in module.modules() if is_expert_stack(child)]


def why_not_splittable(model: PreTrainedModel, layout: Layout) -> str | None:
    """Return the reason why the model's experts cannot be split under this layout, or None if they can."""
    stacks = stacks_of(model)
    if not stacks or not all(_has_only_stacked_weights(stack) for stack in stacks):
        return "the model has no experts that transformers keeps in stacks"
    if layout.offload:
        return "--parallel.offload cannot offload experts that --parallel.ep has split"
    indivisible = [stack.num_experts for stack in stacks if stack.num_experts % layout.shards]
    if indivisible:
        return f"the model's {min(indivisible)} experts do not divide among {layout.shards} ranks"
    return None


def _has_only_stacked_weights(stack: ExpertStack) -> bool:
    return all(len(weight) == stack.num_experts for weight in stack.parameters())


def split_experts(layer: nn.Module, mesh: Mesh) -> set[nn.Parameter]:
    """Keep only this rank's shard of each stack in the layer. Return those weights, which FSDP must ignore."""
    shard_mesh = mesh.submesh("dp")
    named_stacks = {name: module for name, module in layer.named_modules() if is_expert_stack(module)}
    split_weights = set()
    for stack_name, stack in named_stacks.items():
        for name, weight in stack.named_parameters():
            shards = weight.data.chunk(shard_mesh.size())
            own_shard = shards[shard_mesh.get_local_rank()].clone()
            sharded = nn.Parameter(DTensor.from_local(own_shard, shard_mesh, [Shard(0)]), weight.requires_grad)
            setattr(stack, name, sharded)
            split_weights.add(sharded)
        outermost = layer.get_submodule(stack_name.replace(".base_layer", ""))  # LoRA wraps a stack once per weight.
        change_forward(outermost, Change.SPLIT, SplitExperts(outermost, stack, mesh))
    return split_weights


def split_layers(model: nn.Module) -> dict[str, "SplitExperts"]:
    """Return the `SplitExperts` of each stack that `split_experts` has split, by the name of its module."""
    layers = {}
    for name, module in model.named_modules():
        forward = changes_of(module).get(Change.SPLIT)
        if isinstance(forward, SplitExperts):
            layers[name] = forward
    return layers


class SplitExperts:
    """The `forward` of a split stack of experts. `outermost` is the stack, or the last LoRA wrapper around it."""

    def __init__(self, outermost: nn.Module, stack: ExpertStack, mesh: Mesh) -> None:
        assert mesh.expert_peers is not None and mesh.expert_block is not None
        self._stack = stack
        self._peers = mesh.expert_peers
        self._block = mesh.expert_block
        _, self._adapters = unwrapped(outermost)
        self._experts_per_rank = stack.num_experts // self._peers.size()
        # This counts the tokens that this rank has sent to each expert, in passes with gradients.
        self.loads = np.zeros(stack.num_experts, np.int64)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Send each token to its top k experts, and return the weighted sum of their outputs."""
        ranks = self._peers.size()
        chosen_experts = top_k_index.flatten()  # [tokens * k]
        by_expert = chosen_experts.argsort(stable=True)

        # The ranks first tell each other how many rows to expect. Both tensors are [ranks, experts per rank].
        send_counts = chosen_experts.bincount(minlength=self._stack.num_experts).view(ranks, -1)
        receive_counts = all_to_all(send_counts, sent=[1] * ranks, received=[1] * ranks, group=self._peers)
        host_send_counts, host_receive_counts = torch.stack([send_counts, receive_counts]).cpu().numpy()
        sent = host_send_counts.sum(1).tolist()
        received = host_receive_counts.sum(1).tolist()
        if torch.is_grad_enabled():
            self.loads += host_send_counts.ravel()

        token_indices = by_expert // top_k_index.shape[1]
        rows = all_to_all(hidden_states[token_indices], sent=sent, received=received, group=self._peers)
        own_experts = torch.arange(self._experts_per_rank, device=rows.device).repeat(ranks)
        expert_of_row = own_experts.repeat_interleave(receive_counts.flatten(), output_size=len(rows))
        results = self._run_padded(rows, expert_of_row)
        returned = all_to_all(results, sent=received, received=sent, group=self._peers)

        outputs = returned[by_expert.argsort()].unflatten(0, top_k_index.shape)  # [tokens, k, width]
        return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _run_padded(self, rows: Tensor, expert_of_row: Tensor) -> Tensor:
        """Run the rows with one more, so that a rank which got no token still takes part in the backward pass."""
        rows = F.pad(rows, (0, 0, 0, 1))
        expert_of_row = F.pad(expert_of_row, (0, 1))
        if self._block.size() > 1:
            # With checkpointing, the gathered weights are not kept, but gathered again for the backward pass.
            results = checkpoint(self._run_own_experts, rows, expert_of_row, use_reentrant=False)
        else:
            results = self._run_own_experts(rows, expert_of_row)
        return results[:-1]

    def _run_own_experts(self, rows: Tensor, expert_of_row: Tensor) -> Tensor:
        """Run each row through one of this rank's experts. Without LoRA, the stack's own `forward` does that."""
        dtype = matmul_dtype(rows)
        own_stack = _StackView(self._stack, weights=self._own_weights(dtype), num_experts=self._experts_per_rank)
        top_1_weights = rows.new_ones(len(rows), 1)
        inputs = (rows.to(dtype), expert_of_row[:, None], top_1_weights)
        if self._adapters:
            first_expert = self._peers.rank() * self._experts_per_rank
            return adapted_experts(own_stack, self._adapters, *inputs, first_expert=first_expert)
        return type(self._stack).forward(own_stack, *inputs)

    def _own_weights(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the whole weights of this rank's experts."""
        weights = {}
        for name, weight in self._stack.named_parameters():
            weights[name] = trainable_working_copy(weight.to_local(), dtype)
        if self._block.size() > 1:
            weights = {name: gather_shards(weight, self._block) for name, weight in weights.items()}
        return weights


class _StackView:
    """Stands in for `self` in a stack's `forward`. It has the stack's attributes, but only some of its experts."""

    def __init__(self, stack: ExpertStack, *, weights: dict[str, Tensor], num_experts: int) -> None:
        self._stack = stack
        self.num_experts = num_experts
        vars(self).update(weights)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stack, name)
