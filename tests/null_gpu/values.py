"""Values mode: each CUDA operator runs its own checks, and the CPU then computes its result in the same memory.

This mode shows real losses and gradients under CUDA's autocast, and any CPU tensor that meets a CUDA one. It cannot
run Triton's kernels.
"""

import torch
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# Operators that need no kernel, or whose result the stub's copies already make right.
_NO_KERNEL = {
    "_assert_async",
    "_assert_tensor_metadata",
    "_local_scalar_dense",
    "_unsafe_view",
    "empty",
    "empty_like",
    "empty_strided",
    "is_pinned",
    "is_same_size",
    "is_set_to",
    "new_empty",
    "new_empty_strided",
    "record_stream",
    "resize_",
    "set_",
}


class Values(TorchDispatchMode):
    """Inside this context each CUDA operator runs its real checks, and the CPU then computes it in the same memory."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        # The fused attentions have no CPU twin.
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)

    @classmethod
    def ignore_compile_internals(cls):
        """Let torch.compile trace without this mode."""
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if isinstance(operator, torch._ops.HigherOrderOperator):
            return tree_map(_to_device, operator(*tree_map(on_host, args), **kwargs))
        if FakeTensor in types or detect_fake_mode():  # DTensor works out its results' shapes on fake tensors
            return operator(*args, **kwargs)
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        if torch.is_inference_mode_enabled():  # there, an operator such as `to` arrives whole, and hides its kernels
            with self:
                result = operator.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if not _needs_kernel(operator, args, kwargs):
            return operator(*args, **kwargs)
        if _size_depends_on_values(operator, args, kwargs):
            torch.empty((), device="cuda").item()  # the real operator would wait for the device
            result = _compute(operator, args, kwargs)
            return args[0] if _name(operator).endswith("_") else tree_map(_to_device, result)
        return _check_and_compute(operator, args, kwargs)


def _name(operator):
    """The operator's name without its overload, such as "addmm"."""
    return operator.overloadpacket.__name__


def _is_cuda(value):
    """Whether this is a CUDA tensor or a CUDA device."""
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "cuda"


def _needs_kernel(operator, args, kwargs):
    """Whether a real GPU would compute something for this call."""
    if operator.is_view or torch.Tag.inplace_view in operator.tags or _name(operator) in _NO_KERNEL:
        return False
    if operator.namespace in ("c10d", "_c10d_functional"):
        return False
    return any(_is_cuda(value) for value in tree_leaves((args, kwargs)))


def _size_depends_on_values(operator, args, kwargs):
    """Whether the CUDA operator would read back a kernel's result. It cannot run here, since there is none."""
    name = _name(operator)
    if name in ("equal", "allclose", "masked_scatter_backward"):
        return True
    masks = [index for index in tree_leaves(args[1:2]) if isinstance(index, torch.Tensor) and index.dtype == torch.bool]
    if masks and name.startswith(("index", "_index_put")):
        return True
    return torch.Tag.dynamic_output_shape in operator.tags and name != "index" and kwargs.get("output_size") is None


def _check_and_compute(operator, args, kwargs):
    """Run the CUDA operator for its checks and its outputs, and then fill those in from the CPU."""
    written = _written_tensors(operator, args, kwargs)
    before = [on_host(tensor).clone() for tensor in written]
    result = operator(*args, **kwargs)
    for tensor, values in zip(written, before, strict=True):  # its copies and fills were real, so undo them
        if tensor.shape == values.shape:
            on_host(tensor).copy_(values)
    computed = _compute(operator, args, kwargs)
    if not written:
        for output, values in zip(tree_leaves(result), tree_leaves(computed), strict=False):
            tensors = isinstance(output, torch.Tensor) and isinstance(values, torch.Tensor)
            if tensors and output.numel() == values.numel():
                on_host(output).copy_(values.reshape(output.shape))
    return result


def _written_tensors(operator, args, kwargs):
    """The arguments that the operator changes in place."""
    parameters = operator._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
    written = [given.get(arg.name) for arg in parameters if arg.alias_info and arg.alias_info.is_write]
    return [value for value in tree_leaves(written) if isinstance(value, torch.Tensor)]


def _compute(operator, args, kwargs):
    """The operator's result on the CPU. The special cases are forms that only CUDA has."""
    name = _name(operator)
    args, kwargs = tree_map(on_host, (args, kwargs))
    kwargs.pop("pin_memory", None)
    kwargs.pop("non_blocking", None)
    if name == "addmm" and "dtype" in operator._overloadname:
        return kwargs["out"].copy_(args[0] + args[1].float() @ args[2].float())
    if name == "log_sigmoid_backward":
        return args[0] * torch.sigmoid(-args[1])
    if name in ("_softmax", "_log_softmax") and args[2]:  # half_to_float
        args = (args[0].float(), args[1], False)
    elif name.endswith("softmax_backward_data"):
        args = (*args[:3], args[0].dtype)
    elif name == "histc":
        args = (args[0].float(), *args[1:])
    return operator(*args, **kwargs)


def on_host(value):
    """The CPU's twin of a CUDA tensor, device or generator. A tensor's twin shares its memory."""
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return torch.Generator().manual_seed(value.initial_seed())
    if not _is_cuda(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    storage = value.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(host, value.storage_offset(), value.shape, value.stride())


def _to_device(value):
    """A CUDA copy of a tensor that the CPU has computed."""
    if not isinstance(value, torch.Tensor):
        return value
    copy = torch.empty_like(value, device="cuda")
    on_host(copy).copy_(value)
    return copy
