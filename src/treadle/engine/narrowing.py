"""How a float32 weight becomes the 16-bit number that a matmul reads.

A model that was stored in 16 bits starts with every weight exactly on that type's grid. Rounding to nearest would give
back each first value until the weight had moved by half a step, which takes many updates at a fine-tuning rate. Until
then the model would train on, and sample from, its old self.

So each gap between two 16-bit numbers has its own threshold for rounding up, and the thresholds are spread evenly. Of
the weights that have moved by a tenth of a step, a tenth are then rounded onward, as in stochastic rounding. The result
depends on the value alone, so it is the same on every rank, in every layout, in the sampler and after a resume. The
price is that a model has only some hundreds of thresholds, so a move below a hundredth of a step arrives only roughly.
"""

import torch
from torch import Tensor

_UPPER_HALF = -(1 << 16)  # the bits of a float32 that bfloat16 keeps
# This is near 2**16 divided by the square of the golden ratio, whose multiples are spread most evenly. It is twice an
# odd number. So both zeros get no offset, and only 2 and -2 get half a step, which rounds back to them.
_SPREAD = 25034
_FLOAT16_EXTRA_BITS = 3  # the bits that float16's mantissa has beyond bfloat16's
_CPU_BLOCK = 1 << 20  # The numbers that are rounded at once. On a CPU they should stay in the cache.
_GPU_BLOCK = 1 << 25


def narrowed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight in `dtype`, with no gradient. A number that this type can hold is never changed."""
    weight = weight.detach()
    if not _loses_bits(weight, dtype):
        return weight.to(dtype)
    if torch.compiler.is_compiling():
        return _with_offsets(weight, dtype).to(dtype)
    result = torch.empty_like(weight, dtype=dtype)
    copy_narrowed(weight, into=result)
    return result


def copy_narrowed(weight: Tensor, *, into: Tensor) -> None:
    """Write what `narrowed` would return into a tensor of the same shape."""
    weight = weight.detach()
    if not _loses_bits(weight, into.dtype):
        into.copy_(weight)
        return
    block = _CPU_BLOCK if weight.is_cpu else _GPU_BLOCK
    rows = max(1, block * len(weight) // weight.numel())
    for source, target in zip(weight.split(rows), into.split(rows), strict=True):
        target.copy_(_with_offsets(source, into.dtype))


def _loses_bits(weight: Tensor, dtype: torch.dtype) -> bool:
    narrows = weight.dtype == torch.float32 and dtype in (torch.bfloat16, torch.float16)
    return narrows and weight.ndim > 0 and weight.numel() > 0


def _with_offsets(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Move each number by up to half a step of `dtype`, so that rounding it to nearest applies its gap's threshold."""
    bits = weight.view(torch.int32)
    offsets = bits & _UPPER_HALF
    offsets *= _SPREAD  # The product overflows, and its upper half is then a signed hash of the gap.
    offsets >>= 16
    if dtype == torch.float16:
        offsets >>= _FLOAT16_EXTRA_BITS
        offsets |= 1  # An odd offset is never exactly half a step.
    offsets += bits
    return offsets.view(torch.float32)
