"""Tensor parallelism from the model's own plan. Stacked experts stay whole on each rank: they have `ep`."""

from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from treadle.errors import require
from treadle.model.backbone import Model, layers_of
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees, passes
from treadle.model.cpu.matmul import linear as apply_linear
from treadle.model.loading.quantize import stored_method
from treadle.model.parallel.sequence import blocks_of, split_sequence
from treadle.model.parallel.stages import probe_row
from treadle.model.probing.tiny_model import tiny_model
from treadle.model.shape import shape_of

_STYLES: dict[str, Callable[[], Any]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
}
_PARTIAL = "replicated_with_grad_allreduce"  # such as a norm over each head


def _planned(model: Model, layer: nn.Module) -> Iterator[tuple[Any, str]]:
    modules = dict(layer.named_modules())
    for pattern, style in (model.config.get_text_config().base_model_tp_plan or {}).items():
        name = pattern.partition("layers.*.")[2]
        if name and name in modules and "experts" not in name.split("."):
            yield modules[name], style


def obstacle(model: Model, ranks: int) -> str | None:
    config, shape = model.config.get_text_config(), shape_of(model.config)
    planned = [pair for layer in layers_of(model) for pair in _planned(model, layer)]
    if not planned:
        return f"transformers has no tensor-parallel plan for {config.model_type}"
    weights = {name for layer in layers_of(model) for name, _ in layer.named_parameters() if "experts" not in name}
    if lone := weights & {pattern.partition("layers.*.")[2] for pattern in config.base_model_tp_plan}:
        return f"the tensor-parallel plan of {config.model_type} splits {min(lone)}, which is no linear layer"
    if stored_method(model.config) == "bitsandbytes":
        return "tensor parallelism cannot split the checkpoint's quantised weights"
    for module, style in planned:
        if style != _PARTIAL and not (style in _STYLES and isinstance(module, nn.Linear)):
            return f"the tensor-parallel plan of {config.model_type} has a step that treadle lacks, {style}"
    for what, size in (
        ("attention heads", shape.heads),
        ("key-value heads", shape.kv_heads),
        *(("features in a layer", m.weight.shape[s.startswith("row")]) for m, s in planned if s != _PARTIAL),
    ):
        if size % ranks:
            return f"the model's {size} {what} do not divide among {ranks} ranks"
    return None


def narrow_layer(model: Model, layer: nn.Module, ranks: int) -> None:
    """Give a weightless layer the shapes that it has on one of the ranks, for counting. It needs no process group."""
    for module, style in _planned(model, layer):
        if style in ("colwise", "rowwise"):  # the other styles gather their activations
            axis = int(style == "rowwise")
            for linear in _split_linears(module, style):
                for weight in (weight for weight in linear.parameters() if weight.ndim > axis):
                    weight.data = weight.data.chunk(ranks, axis)[0].clone()


def split_weights(model: Model, layer: nn.Module) -> set[nn.Parameter]:
    """The weights of which each rank holds a part."""
    styled = [(module, style) for module, style in _planned(model, layer) if style != _PARTIAL]
    return {weight for pair in styled for linear in _split_linears(*pair) for weight in linear.parameters()}


def _split_linears(module: Any, style: str) -> list[nn.Module]:
    if not hasattr(module, "base_layer"):
        return [module]
    require(not module.lora_magnitude_vector, "A DoRA adapter cannot go with --parallel.tp.")
    # Of an adapter's two matrices, the one on the split side is split. The other sees whole inputs.
    return [module.base_layer, *(module.lora_B if style.startswith("col") else module.lora_A).values()]


def summed_blocks(model: Model) -> set[nn.Module]:
    """The blocks that split all their weights by columns and then by rows, so each rank's output is a term of a sum."""
    found = set()
    for layer in layers_of(model):
        plain = [module for module, style in _planned(model, layer) if style in ("colwise", "rowwise", _PARTIAL)]
        weights = {weight for module in plain for weight in module.parameters()}
        found |= {block for block in blocks_of(layer) if weights >= set(block.parameters())}
    return found


class _Reversed:
    """An `Exchange` for one process. It moves every token, and undoes a halving of each term of a sum."""

    def scatter(self, whole: Tensor, summed: bool) -> Tensor:
        return nn.functional.pad(whole, (0, 0, 0, 1)).flip(-2) * (1 + summed)

    def gather(self, own: Tensor, summed: bool) -> Tensor:
        return own.flip(-2)


def takes_split_sequence(model: Model) -> bool:
    """Whether all that a layer does outside its blocks is to each token alone: a tiny model must show it."""

    def trial() -> bool:
        small = tiny_model(model)
        expected, summed = probe_row(small), summed_blocks(small)
        split_sequence(small, _Reversed(), summed)
        inside = {module for block in summed for module in block.modules()}
        for module, style in (pair for layer in layers_of(small) for pair in _planned(small, layer)):
            if style == "rowwise" and module in inside:
                module.register_forward_hook(lambda module, inputs, output: output / 2)
        return agrees(Results([expected]), Results([probe_row(small)]), FLOAT32_OPERATION)

    return passes(trial)  # it raises if something beside the hidden states has a row for each token


def split_layer(model: Model, layer: nn.Module, mesh: Any, summed: set[nn.Module] | None) -> set[nn.Parameter]:
    """Split the layer in place. Returns the weights whose gradients must still be summed over the ranks.

    `summed` is None without sequence parallelism. With it, those blocks exchange nothing themselves.
    """
    trained = {name: weight.requires_grad for name, weight in layer.named_parameters()}
    inside = {module for block in summed or () for module in block.modules()}
    for module, style in _planned(model, layer):
        if style != _PARTIAL and module in inside:
            _split_alone(module, style, mesh)
        elif style != _PARTIAL:
            for linear in _split_linears(module, style):
                parallelize_module(linear, mesh, _STYLES[style](), src_data_rank=None)
    for name, weight in layer.named_parameters():
        weight.requires_grad_(trained[name])
    found = {w for module, style in _planned(model, layer) if style == _PARTIAL for w in module.parameters()}
    if summed is not None:
        whole = {weight for block in set(blocks_of(layer)) - summed for weight in block.parameters()}
        found |= {weight for weight in layer.parameters() if weight not in whole and not isinstance(weight, DTensor)}
    return found


def _split_alone(module: nn.Module, style: str, mesh: Any) -> None:
    """Split a linear layer so that it computes on this rank's part, and exchanges nothing."""
    axis = int(style == "rowwise")
    for linear in _split_linears(module, style):
        for name, weight in linear.named_parameters():
            if weight.ndim > axis:
                own = distribute_tensor(weight.detach(), mesh, [Shard(axis)], src_data_rank=None)
                setattr(linear, name, nn.Parameter(own))
    terms = mesh.size() if axis else 1

    def forward(linear: nn.Linear, x: Tensor) -> Tensor:
        return _own_part(linear, terms, x)

    for linear in (each for each in module.modules() if isinstance(each, nn.Linear)):
        # With a partial, each layer would be compiled on its own.
        linear.forward = MethodType(forward, linear)  # type: ignore[method-assign]


def _own_part(linear: nn.Linear, terms: int, x: Tensor) -> Tensor:
    """Each of a sum's `terms` has its share of the bias."""
    weight, bias = (each.to_local() if isinstance(each, DTensor) else each for each in (linear.weight, linear.bias))
    product = apply_linear if x.is_cpu and not torch.compiler.is_compiling() else nn.functional.linear
    return product(x, weight, bias if bias is None or terms == 1 else bias / terms)
