"""One micro-batch of the real forward and backward code, run on a weightless model and counted.

Two things have no meta form, and get stand-ins: autocast, and the attention kernel.
"""

import collections
import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from treadle.batching.forest import grow
from treadle.batching.planner import Chunk, paths_of
from treadle.data.sample import Example, Sample
from treadle.internals.torch import is_in_backward_pass, tree_leaves
from treadle.model.attention.forest import ForestAttention
from treadle.model.attention.interface import AttentionCall
from treadle.model.backbone import Model, layers_of
from treadle.model.capabilities import ALL, Capabilities
from treadle.model.counting.operations import Count, Counter
from treadle.model.forward.head import ROWS, Head
from treadle.model.forward.logprob_model import CarriedState, LogProbModel, MicroBatch
from treadle.model.forward.softmax import fusible_softmax
from treadle.model.forward.speed import fuse_layers
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.prepare import checkpoint_activations
from treadle.model.objective import Scores, TokenBatch, Unit
from treadle.model.parallel.sequence import split_sequence
from treadle.model.parallel.tensor_parallel import narrow_layer, takes_split_sequence
from treadle.model.parallel.vocabulary import tables_to_split

_AUTOCAST = {F.linear, torch.addmm, torch.bmm, torch.baddbmm, torch.matmul, Tensor.matmul, Tensor.__matmul__}
_META = torch.device("meta")


@dataclass(frozen=True)
class Setup:
    """How a model runs. The defaults are a GPU's."""

    dtype: torch.dtype = torch.bfloat16
    cpu_kernels: bool = False  # ours, which fuse about what a compiler does
    compiled: bool = True
    capabilities: Capabilities = ALL
    checkpointing: bool = False
    head_rows: int = ROWS
    sharded: bool = False  # FSDP, which gathers the layers in `dtype`
    tp: int = 1
    unit: Unit = "token"  # of the objective
    temperature: float | None = None


@dataclass(frozen=True)
class Shape:
    """A micro-batch: its tokens, the length of its samples, and the share of their tokens that is in the loss."""

    tokens: int
    length: int
    scored: float = 1.0
    farther: float = 1.0  # how many times as many keys its tokens attend to as such samples' would

    def split(self, ranks: int) -> "Shape":
        """One context-parallel rank's part."""
        tokens = -(-self.tokens // ranks)
        return replace(self, tokens=tokens, farther=min(self.length, self.tokens) / min(self.length, tokens))


def count_pass(model: Model, setup: Setup, shape: Shape) -> Count:
    """Forward, and backward if the model trains. `model` is on the meta device, and is left as it is.

    The gradients exist beforehand, as in every micro-batch of a step but the first, and are not in the peak.
    """
    layers = layers_of(model)
    alike = len({str([weight.shape for weight in layer.parameters()]) for layer in layers}) == 1
    if len(layers) <= 4 or not alike:
        return _count(model, setup, shape, len(layers))
    # Each further pair of layers adds the same. Pairs, since many models alternate two kinds of attention.
    two, four, pairs = _count(model, setup, shape, 2), _count(model, setup, shape, 4), len(layers) / 2 - 1
    added = collections.Counter(four.kernels) - collections.Counter(two.kernels)
    kernels = [kernel for kernel, times in added.items() for _ in range(round(times * pairs))]
    syncs, peak = (round(a + (b - a) * pairs) for a, b in ((two.syncs, four.syncs), (two.peak, four.peak)))
    return Count(two.kernels + kernels, syncs, peak)


def _count(model: Model, setup: Setup, shape: Shape, depth: int) -> Count:
    """With only the first `depth` layers."""
    layers = layers_of(model)
    memo: dict[int, Any] = {}
    memo[id(layers)] = copy.deepcopy(layers[:depth], memo)
    model = copy.deepcopy(model, memo)
    model.config.get_text_config().num_hidden_layers = depth
    counter, half = Counter(fusing=setup.compiled or setup.cpu_kernels), setup.dtype != torch.float32
    stand_ins = _StandIns(setup, counter)
    module = _Counted(_prepared(model, setup, counter, stand_ins), setup, counter, shape.farther)
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    for weight in trained:
        weight.grad = torch.empty_like(weight)
    micro_batch = _micro_batch(shape, setup)
    with counter, torch.set_grad_enabled(bool(trained)):
        with torch.autocast("cpu", setup.dtype if half else None, enabled=half):
            loss = module.train()(micro_batch).loss
        stand_ins.cached.clear()
        if trained:
            loss.backward()
    return counter.count


def _prepared(model: Model, setup: Setup, counter: Counter, stand_ins: "_StandIns") -> Model:
    if setup.capabilities.packing and not setup.compiled:
        fuse_layers(model, _META)
    for layer in layers_of(model):
        layer.forward = partial(_layer, layer.forward, counter, stand_ins)
        if setup.tp > 1:
            narrow_layer(model, layer, setup.tp)
        for weight in layer.parameters() if setup.sharded else ():
            weight.data = weight.data.to(setup.dtype)
    if setup.tp > 1:
        for weight in {weight for table in tables_to_split(model) for weight in table.parameters()}:
            weight.data = weight.data.chunk(setup.tp)[0].clone()
        if takes_split_sequence(model):
            split_sequence(model, _OneRank(setup.tp), ())
    if setup.checkpointing:
        checkpoint_activations(model)
    return model


@dataclass(frozen=True)
class _OneRank:
    """An `Exchange` that gives the shapes of sequence parallelism."""

    ranks: int

    def scatter(self, whole: Tensor, summed: bool) -> Tensor:
        return whole.chunk(self.ranks, -2)[0].clone()

    def gather(self, own: Tensor, summed: bool) -> Tensor:
        return torch.cat([own] * self.ranks, -2)


def _layer(forward: Callable[..., Any], counter: Counter, stand_ins: "_StandIns", *args: Any, **kwargs: Any) -> Any:
    """Each layer is compiled apart, so what goes in and out is in memory."""
    counter.write_out(each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
    with stand_ins:
        output = forward(*args, **kwargs)
    counter.write_out([output[0] if isinstance(output, tuple) else output])
    return output


def _micro_batch(shape: Shape, setup: Setup) -> MicroBatch:
    samples = []
    for start in range(0, shape.tokens, shape.length):
        length = min(shape.length, shape.tokens - start)
        unscored = length - max(round(shape.scored * length), 1)
        samples.append(Sample(np.zeros(length + 1, np.int64), np.arange(length + 1) > unscored))
    chunk = Chunk(grow(paths_of(samples), grain=0), (0, shape.tokens))
    return MicroBatch(chunk, CarriedState(), TokenBatch.of([Example(0, tuple(samples))]), _Sum(setup.unit))


@dataclass(frozen=True)
class _Sum:
    unit: Unit

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        return scores.values.sum(), {}


class _StandIns(TorchFunctionMode):
    """Autocast, and the stock attention that the fallback path calls."""

    def __init__(self, setup: Setup, counter: Counter) -> None:
        self._setup, self._counter = setup, counter
        self.cached: dict[Tensor, Tensor] = {}  # outside a compiled layer, autocast keeps each trained weight's cast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            query, key, value = map(self._cast, args[:3])
            flops = 2.0 * query.numel() * key.shape[2]
            return _AttentionKernel.apply(self._counter, flops, query, key, value).transpose(1, 2)
        if func in _AUTOCAST and torch.is_autocast_enabled("cpu"):
            args = [self._cast(each) if isinstance(each, Tensor) else each for each in args]
        return func(*args, **kwargs or {})

    def _cast(self, tensor: Tensor) -> Tensor:
        cast = tensor.to(self._setup.dtype)
        recomputing = is_in_backward_pass()  # checkpointing has an autocast block for each layer
        if tensor.is_leaf and tensor.requires_grad and not (self._setup.compiled or recomputing):
            self.cached[tensor] = cast
        return cast


class _Counted(LogProbModel):
    def __init__(self, model: Model, setup: Setup, counter: Counter, farther: float) -> None:
        scalar = has_scalar_head(model)
        super().__init__(model, setup.capabilities, scalar=scalar, temperature=setup.temperature, device=_META)
        self._setup, self._counter, self._farther = setup, counter, farther

    def _attention(self, micro: MicroBatch) -> ForestAttention:
        return _CountedAttention(micro.chunk, self._counter, self._farther)

    def _head(self, micro: MicroBatch) -> Head:
        softmax: Any = self._compiled_softmax if self._setup.compiled else None
        return replace(super()._head(micro), softmax=softmax, rows=self._setup.head_rows)

    def _compiled_softmax(self, logits: Tensor, *settings: Any) -> Any:
        results = fusible_softmax(logits, *settings)
        self._counter.write_out(each for each in results if each is not None)
        return results


class _CountedAttention(ForestAttention):
    """Attention as FlexAttention and our CPU kernel do it: one kernel each way, and no matrix of scores."""

    def __init__(self, chunk: Chunk, counter: Counter, farther: float) -> None:
        super().__init__(chunk)
        self._counter, self._keys_seen = counter, (chunk.forest.positions + 1) * farther

    def __call__(self, call: AttentionCall) -> Tensor:
        pairs = int(self._keys_seen.clip(max=call.window or np.inf).sum()) * call.query.shape[1]
        flops = 2.0 * pairs * (call.key.shape[-1] + call.value.shape[-1])
        return _AttentionKernel.apply(self._counter, flops, call.query, call.key, call.value)


class _AttentionKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, counter: Counter, flops: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
        counter.kernel("attention", flops, (query, key, value, output))
        ctx.counter, ctx.flops = counter, flops
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grads = [torch.empty_like(each) for each in saved[:3]]
        ctx.counter.kernel("attention", 2.5 * ctx.flops, (upstream, *saved, *grads))  # the scores are computed again
        return None, None, *grads
