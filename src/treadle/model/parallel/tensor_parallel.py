"""Tensor parallelism, by the plan in the model's `transformers` config.

Stacked experts stay whole on each rank, because expert parallelism splits those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from transformers import PreTrainedModel

from treadle.engine.working_copies import trainable_working_copy
from treadle.errors import require
from treadle.model.backbone import layers_of
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees, passes
from treadle.model.cpu.matmul import linear as cpu_linear
from treadle.model.loading.quantize import stored_method
from treadle.model.parallel.sequence import blocks_of, split_sequence
from treadle.model.parallel.stages import probe_row
from treadle.model.probing.tiny_model import tiny_model
from treadle.model.replacing import Change, change_forward
from treadle.model.shape import shape_of

_SPLIT_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
}
# A module of this style stays whole, but sees only a rank's own heads, as a norm over each head does.
_REPLICATED_STYLE = "replicated_with_grad_allreduce"


@dataclass(frozen=True)
class _PlanEntry:
    """A module that the model's tensor-parallel plan names, with the style that the plan gives it."""

    module: Any  # a linear layer, a LoRA wrapper of one, or a norm
    style: str

    @property
    def is_split(self) -> bool:
        return self.style != _REPLICATED_STYLE

    @property
    def axis(self) -> int:
        """The axis along which the weight is split: 0 for its output features, and 1 for its input features."""
        return 1 if self.style.startswith("rowwise") else 0

    def split_linears(self) -> list[nn.Module]:
        """Return the linear layers whose weights are split: the module itself, or the parts of a LoRA wrapper."""
        if not hasattr(self.module, "base_layer"):
            return [self.module]
        require(not self.module.lora_magnitude_vector, "A DoRA adapter cannot be used with --parallel.tp.")
        # Of an adapter's two matrices, only the one that has the split features is split.
        adapters = self.module.lora_B if self.axis == 0 else self.module.lora_A
        return [self.module.base_layer, *adapters.values()]


def _styles_by_name(model: PreTrainedModel) -> dict[str, str]:
    """Return the plan's style for each name within a layer, such as `self_attn.q_proj`, leaving out experts."""
    plan = model.config.get_text_config().base_model_tp_plan or {}
    styles = {}
    for pattern, style in plan.items():
        name = pattern.partition("layers.*.")[2]
        if name and "experts" not in name.split("."):
            styles[name] = style
    return styles


def _layer_plan(model: PreTrainedModel, layer: nn.Module) -> list[_PlanEntry]:
    modules = dict(layer.named_modules())
    return [_PlanEntry(modules[name], style) for name, style in _styles_by_name(model).items() if name in modules]


def _whole_plan(model: PreTrainedModel) -> list[_PlanEntry]:
    entries = []
    for layer in layers_of(model):
        entries += _layer_plan(model, layer)
    return entries


def why_not_splittable(model: PreTrainedModel, ranks: int) -> str | None:
    """Return the reason why the model cannot be split over this many tensor-parallel ranks, or None if it can."""
    model_type = model.config.get_text_config().model_type
    entries = _whole_plan(model)
    if not entries:
        return f"transformers has no tensor-parallel plan for {model_type}"
    bare_weights = _bare_weights_in_plan(model)
    if bare_weights:
        return f"the tensor-parallel plan of {model_type} splits {min(bare_weights)}, which is not a linear layer"
    if stored_method(model.config) == "bitsandbytes":
        return "tensor parallelism cannot split the checkpoint's quantised weights"
    split_entries = [entry for entry in entries if entry.is_split]
    for entry in split_entries:
        if entry.style not in _SPLIT_STYLES or not isinstance(entry.module, nn.Linear):
            return f"the tensor-parallel plan of {model_type} uses {entry.style} in a way that treadle does not support"

    shape = shape_of(model.config)
    split_sizes = [("attention heads", shape.heads), ("key-value heads", shape.kv_heads)]
    split_sizes += [("features in a layer", entry.module.weight.shape[entry.axis]) for entry in split_entries]
    for description, size in split_sizes:
        if size % ranks:
            return f"the model's {size} {description} do not divide among {ranks} ranks"
    return None


def _bare_weights_in_plan(model: PreTrainedModel) -> set[str]:
    """Return the names in the plan that stand for a parameter, and not for a module."""
    weight_names: set[str] = set()
    for layer in layers_of(model):
        weight_names.update(name for name, _ in layer.named_parameters() if "experts" not in name)
    return weight_names & _styles_by_name(model).keys()


def split_weights(model: PreTrainedModel, layer: nn.Module) -> set[nn.Parameter]:
    """Return the layer's weights of which each tensor-parallel rank holds only a part."""
    weights: set[nn.Parameter] = set()
    for entry in _layer_plan(model, layer):
        if entry.is_split:
            for linear in entry.split_linears():
                weights.update(linear.parameters())
    return weights


def summed_blocks(model: PreTrainedModel) -> set[nn.Module]:
    """Return the blocks whose output is the sum of the ranks' outputs, because they split by columns, then by rows."""
    planned_weights: set[nn.Parameter] = set()
    for entry in _whole_plan(model):
        if entry.style in ("colwise", "rowwise", _REPLICATED_STYLE):
            planned_weights.update(entry.module.parameters())
    blocks: set[nn.Module] = set()
    for layer in layers_of(model):
        blocks.update(block for block in blocks_of(layer) if planned_weights.issuperset(block.parameters()))
    return blocks


def _modules_inside(blocks: set[nn.Module]) -> set[nn.Module]:
    modules: set[nn.Module] = set()
    for block in blocks:
        modules.update(block.modules())
    return modules


class _ReversingExchange:
    """An `TokenExchange` that imitates two ranks in one process.

    It pads and reverses the tokens, so that anything which depends on their places goes wrong, and it imitates a sum
    over the ranks by doubling.
    """

    def scatter(self, whole: Tensor, summed: bool) -> Tensor:
        own = F.pad(whole, (0, 0, 0, 1)).flip(-2)
        return own * 2 if summed else own

    def gather(self, own: Tensor, summed: bool) -> Tensor:
        return own.flip(-2)


def takes_split_sequence(model: PreTrainedModel) -> bool:
    """Return whether the model allows sequence parallelism, as a tiny model of its architecture shows.

    It does if all that a layer computes outside its blocks applies to each token on its own.
    """

    def halve_output(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output / 2  # This imitates one of two ranks' terms of a sum.

    def trial() -> bool:
        small = tiny_model(model)
        expected = probe_row(small)
        summed = summed_blocks(small)
        split_sequence(small, _ReversingExchange(), summed)
        inside_summed = _modules_inside(summed)
        for entry in _whole_plan(small):
            if entry.style == "rowwise" and entry.module in inside_summed:
                entry.module.register_forward_hook(halve_output)
        return agrees(Results([expected]), Results([probe_row(small)]), FLOAT32_OPERATION)

    # The trial raises an error, and so fails, if a layer has another input with a row for each token.
    return passes(trial)


def split_layer(
    model: PreTrainedModel, layer: nn.Module, mesh: DeviceMesh, summed: set[nn.Module] | None
) -> set[nn.Parameter]:
    """Split the layer in place, and return the weights whose gradients must still be summed over the ranks.

    With sequence parallelism, `summed` is the result of `summed_blocks`. The linear layers in those blocks leave all
    communication to the hooks around the block. Without sequence parallelism, it is None.
    """
    requires_grad = {name: weight.requires_grad for name, weight in layer.named_parameters()}
    inside_summed = _modules_inside(summed or set())
    partial_grads: set[nn.Parameter] = set()
    for entry in _layer_plan(model, layer):
        if not entry.is_split:
            partial_grads.update(entry.module.parameters())
        elif entry.module in inside_summed:
            _split_without_communication(entry, mesh)
        else:
            for linear in entry.split_linears():
                parallelize_module(linear, mesh, _SPLIT_STYLES[entry.style](), src_data_rank=None)
    for name, weight in layer.named_parameters():
        weight.requires_grad_(requires_grad[name])

    if summed is not None:
        # Any other unsplit weight sees only this rank's tokens or features, unless its block communicates for itself.
        unsplit = {weight for weight in layer.parameters() if not isinstance(weight, DTensor)}
        for block in blocks_of(layer):
            if block not in summed:
                unsplit -= set(block.parameters())
        partial_grads |= unsplit
    return partial_grads


def _split_without_communication(entry: _PlanEntry, mesh: DeviceMesh) -> None:
    """Split a linear layer so that it computes with this rank's part of its weight, and exchanges nothing."""
    for linear in entry.split_linears():
        for name, weight in linear.named_parameters():
            if weight.ndim > entry.axis:  # A row-wise layer's bias stays whole.
                sharded = distribute_tensor(weight.detach(), mesh, [Shard(entry.axis)], src_data_rank=None)
                setattr(linear, name, nn.Parameter(sharded))
    terms = mesh.size() if entry.style == "rowwise" else 1

    def forward(linear: nn.Linear, x: Tensor) -> Tensor:
        return _local_linear(linear, x, terms)

    for module in entry.module.modules():
        if isinstance(module, nn.Linear):
            # With a partial in place of a method, torch would compile each layer on its own.
            change_forward(module, Change.SPLIT, MethodType(forward, module))


def _local_linear(linear: nn.Linear, x: Tensor, terms: int) -> Tensor:
    """Apply this rank's part of a linear layer. The `terms` ranks whose outputs will be summed share its bias."""
    weight: Tensor = linear.weight
    bias: Tensor | None = linear.bias
    if isinstance(weight, DTensor):
        weight = weight.to_local()
    if isinstance(bias, DTensor):
        bias = bias.to_local()
    if bias is not None and terms > 1:
        bias = bias / terms
    if x.is_cpu and not torch.compiler.is_compiling():
        return cpu_linear(x, weight, bias)
    return F.linear(x, trainable_working_copy(weight), bias)
