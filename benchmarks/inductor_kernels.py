"""The fused kernels that torch.compile makes of a decoder layer for an H100, from Inductor's own scheduler.

The layer is traced on the CPU with treadle's settings, and its two graphs are then scheduled on fake CUDA tensors.
Nothing is built or run. Inductor's internals are private, so this follows the torch that constraints.txt pins.
"""

import copy
from contextlib import suppress
from functools import partial
from unittest import mock

import torch
from torch._inductor import compile_fx, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V

from treadle.internals.torch import compiling_for_every_length
from treadle.model import compiler
from treadle.model.attention.interface import IMPLEMENTATION
from treadle.model.backbone import layers_of
from treadle.model.counting.operations import Kernel
from treadle.model.shape import shape_of

GPU = torch.device("cuda", 0)
H100 = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)


@torch.library.custom_op("counted::attention", mutates_args=())
def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Stands for FlexAttention, which nothing is fused with."""
    raise NotImplementedError


@torch.library.custom_op("counted::attention_backward", mutates_args=())
def attention_backward(upstream: torch.Tensor, output: torch.Tensor, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    raise NotImplementedError


attention.register_fake(lambda query, key, value: query.new_empty(1, query.shape[2], query.shape[1], value.shape[3]))
attention_backward.register_fake(lambda upstream, output, inputs: [torch.empty_like(each) for each in inputs])
attention.register_autograd(
    lambda ctx, upstream: tuple(attention_backward(upstream, ctx.saved_tensors[0], list(ctx.saved_tensors[1:]))),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output, *inputs),
)


class Scheduled(BaseException):
    """Ends the call before the layer would run."""


def fused_kernels(model, tokens):
    """Of a middle layer's forward and backward pass: all but the matmuls and attention. `model` needs no weights."""
    layer, shape, kernels = copy.deepcopy(layers_of(model)[1]), shape_of(model.config), []
    layer.to_empty(device="cpu")  # its memory is never touched
    for module in layer.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation_internal = IMPLEMENTATION

    def never_run(*_):
        raise Scheduled

    def schedule(graph, inputs, is_backward=False, **_):
        kernels.extend(scheduled(graph, inputs, is_backward))
        return never_run

    hidden = torch.empty(1, tokens, shape.width, dtype=model.dtype, requires_grad=True)
    rotation = tuple(torch.empty(1, tokens, shape.head_size, dtype=model.dtype) for _ in ("cos", "sin"))
    backend = partial(compile_fx.compile_fx, inner_compile=schedule, config_patches=compiler.OPTIONS)
    compiled = torch.compile(type(layer).forward, dynamic=True, fullgraph=True, backend=backend)
    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with compiling_for_every_length(), uncached, torch.autocast("cpu", torch.bfloat16), suppress(Scheduled):
        compiled(
            layer, hidden, position_embeddings=rotation, treadle_attend=lambda c: attention(c.query, c.key, c.value)
        )
    torch.compiler.reset()
    return kernels


def scheduled(graph, inputs, is_backward):
    fake = torch._guards.detect_fake_mode(inputs)
    with (
        V.set_fake_mode(fake),
        V.set_debug_handler(mock.MagicMock()),
        mock.patch.object(DeviceProperties, "create", lambda device: H100),
        mock.patch.object(scheduler, "has_triton", lambda: True),
    ):
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx.record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=False)
        graph = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        for node in graph.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", GPU)
        with fake:
            inputs = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=GPU) if torch.is_tensor(t) else t
                for t in inputs
            ]
        compile_fx.fake_tensor_prop(graph, inputs)
        lowering = GraphLowering(graph, inputs, shape_env=fake.shape_env, is_backward=is_backward)
        with V.set_graph_handler(lowering):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            nodes = scheduler.Scheduler(lowering.operations).nodes
            sizes = [node.get_read_write_buffers_sizes() for node in nodes if not is_counted_apart(node)]
    return [Kernel("other", 0, size) for size in sizes if size]


def is_counted_apart(node):
    name = str(getattr(node.node, "op_overload", None) or "")
    return node.is_extern() and ("mm." in name or "attention" in name)
