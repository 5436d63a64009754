"""From some rows of the head's logits to the targets' log-probs, the entropies, and the gradient of the logits.

Both forms take the same arguments and give the same three results. The third, the error, is -dlogp/dlogits times the
temperature, which without a cap is softmax - one-hot.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.model import checking
from treadle.model.checking import FLOAT32_MODEL, HALF_RESULT
from treadle.model.compiler import Compiled, WrongResult, resized
from treadle.model.cpu.kernels import ops
from treadle.model.cpu.kernels.probe import kernels_accept

PATH = "compiled softmax"
_CHECKED_ROWS = 16

Results = tuple[Tensor, Tensor | None, Tensor | None]


def softmax_in_place(
    logits: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    cap: float | None,
    temperature: float,
    wants_entropy: bool,
    wants_error: bool,
) -> Results:
    """The form that needs the least memory without a compiler. It uses up the logits. `targets` is [rows, 1]."""
    logits, slope = logits.float(), None
    if bias is not None:
        logits += bias
    if cap:
        slope = 1 - logits.div_(cap).tanh_().square()
        logits *= cap
    if temperature != 1:
        logits /= temperature
    entropy: Tensor | None
    if kernels_accept(logits):
        probabilities, (chosen, entropy) = logits, ops.softmax_(logits, targets)
    else:
        logprobs = torch.log_softmax(logits, -1, out=logits)
        chosen = logprobs.gather(1, targets)[:, 0]
        probabilities = logprobs.exp() if wants_entropy else logprobs.exp_()
        if logits.is_cpu:  # there, log_softmax's sum drifts by about 1e-4 over a large vocabulary, and `sum` does not
            mass = probabilities.sum(-1, keepdim=True)
            chosen, probabilities = chosen - mass.log()[:, 0], probabilities.div_(mass)
        entropy = -logprobs.mul_(probabilities).sum(-1) if wants_entropy else None
    error = probabilities.scatter_(1, targets, chosen.expm1()[:, None]) if wants_error else None
    return chosen, entropy if wants_entropy else None, error if error is None or slope is None else error.mul_(slope)


def plain_logprobs(
    logits: Tensor, targets: Tensor, temperature: float, wants_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """The first two results, in the plain way that autograd can follow."""
    logits = logits if temperature == 1 else logits / temperature
    total = logits.logsumexp(-1, keepdim=True)  # on a CPU, log_softmax's sum drifts
    entropy = torch.special.entr((logits - total).detach().exp()).sum(-1) if wants_entropy else None
    return (logits.gather(1, targets) - total)[:, 0], entropy


class CompiledSoftmax:
    """The form for GPUs, which keeps no float32 copy of the logits. It gives None once it has been given up."""

    def __init__(self, rows: int) -> None:
        """It is compiled and checked on this many `rows` of logits, which should be its usual number."""
        self.compiled = Compiled(fusible_softmax, PATH)
        self._rows = rows

    def __call__(self, logits: Tensor, bias: Tensor | None, targets: Tensor, *settings: Any) -> Results | None:
        if len(logits) == 1:  # which would be compiled apart
            return None
        # Detached, so that no guard tells a view or a parameter from another tensor.
        logits = logits.detach()
        bias = None if bias is None else bias.detach()
        targets = targets.detach().contiguous()
        call = partial(self.compiled, logits, bias, targets, *settings)
        return self.compiled.run(call, partial(self._check, logits, bias, targets, *settings), kind=settings)

    def _check(self, logits: Tensor, bias: Tensor | None, targets: Tensor, *settings: Any) -> None:
        logits = resized(logits, 0, self._rows)
        targets = resized(targets, 0, self._rows)
        results = self.compiled(logits, bias, targets, *settings)
        expected = softmax_in_place(logits[:_CHECKED_ROWS].clone(), bias, targets[:_CHECKED_ROWS], *settings)
        if not all(map(_agree, results, expected)):
            raise WrongResult("it gives other results than the plain one")


def fusible_softmax(
    logits: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    cap: float | None,
    temperature: float,
    wants_entropy: bool,
    wants_error: bool,
) -> Results:
    raw = logits.float() if bias is None else logits.float() + bias
    capped = cap * torch.tanh(raw / cap) if cap else raw
    logprobs = (capped / temperature).log_softmax(-1)
    chosen = logprobs.gather(1, targets)
    entropy = -(logprobs.exp() * logprobs).sum(-1) if wants_entropy else None
    if not wants_error:
        return chosen[:, 0], entropy, None
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    error = torch.where(is_target, chosen.expm1(), logprobs.exp())
    return chosen[:, 0], entropy, (error * (1 - (capped / cap).square()) if cap else error).to(logits.dtype)


def _agree(ours: Tensor | None, plain: Tensor | None) -> bool:
    """Compare number by number. An error of 1e-4 is allowed however small a number is."""
    if ours is None or plain is None:
        return True
    tolerance = FLOAT32_MODEL if ours.dtype == torch.float32 else HALF_RESULT
    reference = checking.Results([plain[..., None]])
    candidate = checking.Results([ours[: len(plain), ..., None]])
    return checking.agrees(reference, candidate, tolerance, floor=1e-4 / tolerance, may_overflow=True)
