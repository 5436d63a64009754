"""A dispatch mode that counts what each operation on meta tensors would cost on a device.

With `fusing`, it also models a compiler. An elementwise result is then *pending*: it takes no kernel and no memory, but
keeps alive the tensors that it is computed from. It is written out once a matmul needs it, or where it is smaller
than they are. That is close to what torch.compile fuses, and to what it recomputes in the backward pass.
"""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from treadle.internals.torch import TorchDispatchMode, changes_its_arguments, tree_map_only

aten = torch.ops.aten

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FUSIBLE = {  # beside those that torch tags as pointwise or as reductions
    *("_to_copy", "cat", "slice_backward", "select_backward", "gather", "index", "arange", "scalar_tensor"),
    *("zeros", "ones", "ones_like", "_softmax", "_log_softmax", "native_layer_norm", "_softmax_backward_data"),
}
_LOOKUPS = {"embedding", "index", "index_select", "gather"}  # they read no more than they write
_MOST_OPERATIONS = 500_000
_WORTH_KEEPING = 0.8  # a result of less than this share of its inputs' size is written out


class Kernel(NamedTuple):
    kind: Literal["matmul", "attention", "other"]
    flops: float
    bytes: int  # read and written


@dataclass
class Count:
    kernels: list[Kernel] = field(default_factory=list)
    syncs: int = 0  # times that the host waits for the device. Those inside one C++ operation are not seen
    peak: int = 0  # bytes, beyond what existed when the count began

    @property
    def bytes(self) -> int:
        return sum(kernel.bytes for kernel in self.kernels)

    @property
    def flops(self) -> float:
        return sum(kernel.flops for kernel in self.kernels)


class _Block:
    """The memory behind a tensor and its views. It lives as long as they, or a pending result, need it."""

    def __init__(self, size: int, counter: "Counter | None") -> None:
        self.size, self._counter = size, counter
        self.pending: dict[_Block, int] | None = None  # what it would be computed from, and the bytes read of each
        self.casts: weakref.WeakValueDictionary[Any, _Block] | None = None

    def __del__(self) -> None:
        if self._counter is not None and self.pending is None:
            self._counter.live -= self.size


class Counter(TorchDispatchMode):
    """Inside `with Counter() as counter`, operations on meta tensors add to `counter.count`."""

    def __init__(self, *, fusing: bool = False) -> None:
        super().__init__()
        self.count, self.live, self._fusing, self._operations = Count(), 0, fusing, 0
        self._results: dict[Any, Any] = {}  # layers repeat, and torch works out many shapes slowly, in Python

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, kind) = kwargs or {}, _classified(func)
        if kind == "view":
            return func(*args, **kwargs)
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise NotImplementedError(f"a micro-batch takes more than {_MOST_OPERATIONS:,} operations")
        inputs = [each for each in _tensors((*args, *kwargs.values())) if each.is_meta]
        target = kwargs.get("device")
        if not inputs and not (target and target.type == "meta"):
            return func(*args, **kwargs)
        if name == "_local_scalar_dense" or (target and target.type == "cpu"):
            self.count.syncs += not kwargs.get("non_blocking")
            return 1 if target is None else torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        fusible = self._fusing and _is_fusible(func)
        if kind == "in place":
            result = kwargs.get("out", args[0])
            if fusible and isinstance(result, Tensor) and _block(result).pending is not None:
                _block(result).pending = _sources(inputs)
            else:
                read = [each for each in inputs if each is not kwargs.get("out")]
                self._run(name, args, read, list(_tensors([result])), fusible)
            return result
        result = self._result(func, args, kwargs)
        outputs = list(_tensors([result]))
        if fusible:
            self._defer(name, inputs, outputs)
        else:
            for output in outputs:
                self._allocate(_attach(output, self))
            if name not in _ALLOCATIONS:
                self._run(name, args, inputs, outputs, fusible)
        return result

    def kernel(self, kind: Any, flops: float, tensors: Iterable[Tensor]) -> None:
        """Count one kernel that no compiler fuses, which reads or writes each of these tensors once."""
        tensors = list(tensors)
        self.write_out(tensors)
        self.count.kernels.append(Kernel(kind, flops, sum(map(_bytes, tensors))))

    def write_out(self, tensors: Iterable[Tensor]) -> None:
        """Compute those that are pending, as at the end of a compiled function."""
        for block in map(_block, tensors):
            if block.pending is not None:
                self.count.kernels.append(Kernel("other", 0, block.size + sum(block.pending.values())))
                self._allocate(block)
                block.pending = None

    def _run(self, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor], fusible: bool) -> None:
        if name in _MATMULS:
            left, right = args[1:3] if "add" in name else args[:2]
            self.kernel("matmul", 2.0 * left.numel() * right.shape[-1], inputs + outputs)
        elif name == "index_add_":  # it reads and writes only the rows that it adds to
            self.kernel("other", 0, [inputs[-1]] * 3)
        elif fusible or name in _LOOKUPS:
            written, read = sum(map(_bytes, outputs)), sum(_sources(inputs).values())
            self.count.kernels.append(Kernel("other", 0, written + (read if fusible else min(read, written))))
        else:
            self.kernel("other", 0, inputs + outputs)

    def _defer(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        sources = _sources(inputs)
        for output in outputs:
            block = _attach(output, self)
            block.pending = sources
            if name in _LOOKUPS:
                block.pending = {source: min(size, block.size) for source, size in sources.items()}
            if name == "_to_copy" and inputs:  # equal casts of one tensor are computed once
                origin, key = _block(inputs[0]), (inputs[0].storage_offset(), output.shape, output.dtype)
                origin.casts = origin.casts or weakref.WeakValueDictionary()
                vars(output.untyped_storage())["block"] = block = origin.casts.setdefault(key, block)
            if name in _LOOKUPS or block.size < _WORTH_KEEPING * sum(sources.values()):
                self.write_out([output])

    def _allocate(self, block: _Block) -> None:
        self.live += block.size
        self.count.peak = max(self.count.peak, self.live)

    def _result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """New meta tensors, shaped as the operation's results."""
        key = (func, _described(args), _described(tuple(kwargs.items())))
        if key not in self._results:
            result = _grouped_mm(*args[:3]) if func is aten._grouped_mm.default else func(*args, **kwargs)
            self._results[key] = tree_map_only(Tensor, _maker, result)
        makers = self._results[key]
        return makers() if callable(makers) else tree_map_only(partial, lambda make: make(), makers)


def _maker(like: Tensor) -> Any:
    return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device="meta")


@cache
def _classified(func: Any) -> tuple[str, str]:
    name = func.overloadpacket.__name__
    if func.is_view or torch.Tag.inplace_view in func.tags or name in ("_unsafe_view", "unsafe_split"):
        return name, "view"
    return name, "in place" if changes_its_arguments(func) else "new"


@cache
def _is_fusible(func: Any) -> bool:
    tagged = torch.Tag.pointwise in func.tags or torch.Tag.reduction in func.tags
    return tagged or func.overloadpacket.__name__ in _FUSIBLE


def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Its own meta kernel takes bfloat16 alone, though devices run it in any type."""
    groups = offsets.shape if right.ndim == 2 else ()
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


def _attach(tensor: Tensor, counter: Counter | None) -> _Block:
    storage = tensor.untyped_storage()
    vars(storage)["block"] = block = _Block(storage.nbytes(), counter)
    return block


def _block(tensor: Tensor) -> _Block:
    """A tensor from before the count, such as a weight, gets a block that counts for nothing."""
    return vars(tensor.untyped_storage()).get("block") or _attach(tensor, None)


def _bytes(tensor: Tensor) -> int:
    return min(tensor.nbytes, _block(tensor).size)  # a broadcast tensor is read once


def _sources(tensors: Iterable[Tensor]) -> dict[_Block, int]:
    """The memory that a fused kernel reads to compute something from these tensors."""
    sources: dict[_Block, int] = {}
    for tensor in tensors:
        block = _block(tensor)
        for source, size in ({block: _bytes(tensor)} if block.pending is None else block.pending).items():
            sources[source] = max(sources.get(source, 0), size)
    return sources
