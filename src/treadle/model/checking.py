"""The one check by which a fast path earns trust: it must give the outputs and the gradients of its reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.engine.hardware import out_of_memory
from treadle.errors import first_line

# The largest relative errors that are put down to rounding.
FLOAT32_OPERATION = 1e-5  # for one operation on a CPU, or a tiny model's forward pass
FLOAT32_MODEL = 1e-4  # for a tiny model's log-probs and gradients, or a GPU's kernel
TF32_LAYER = 5e-3  # for a layer in float32, whose matmuls a GPU may run in TF32
HALF_RESULT = 1e-2  # for a result that is computed in float32, and then rounded to 16 bits
HALF_ATTENTION = 2e-2
HALF_RECURRENCE = 3e-2
HALF_LAYER = 5e-2
ROUNDING_STEPS = 4  # for a single number, in steps of its own type
SOFTMAX_ABSOLUTE = 1e-4  # A softmax's results may have this absolute error, however small they are.

# Some gradients are zero in exact arithmetic, such as that of a key's bias. In float32 they are noise of this size,
# relative to the largest gradient.
_GRADIENT_NOISE = 1e-6
# A candidate's errors, and those that come of rounding the input anew, are two draws of about the same size.
_NUDGED_ERROR_FACTOR = 4
_NUDGED_SHARE_FACTOR = 2
_SHARE_BY_CHANCE = 0.01


@dataclass(frozen=True)
class Results:
    """What one side of a check has computed. Each row of an output is compared on its own, and so is each gradient."""

    outputs: Sequence[Tensor] = ()
    gradients: Sequence[Tensor] = ()

    @classmethod
    def of_logprobs(cls, logprobs: Tensor) -> "Results":
        """Compare each log-prob on its own, and by its absolute error, which is its probability's relative error."""
        return cls([logprobs.double().exp()[..., None]])


@dataclass(frozen=True)
class _Errors:
    rows: Tensor  # the relative error of each row of each output
    gradients: Tensor  # that of each gradient


def agrees(
    reference: Results,
    candidate: Results,
    tolerance: float,
    *,
    floor: float = 0.0,
    may_overflow: bool = False,
    nudged: Callable[[], Results] | None = None,
    on_all_ranks: Callable[[Tensor], bool] = bool,
) -> bool:
    """Return whether the candidate's results are the reference's, to within a relative error of `tolerance`.

    A row whose norm is under `floor` may have the error of a row of that norm. With `may_overflow`, the inputs are a
    run's own, so a reference that is not finite proves nothing against the candidate.

    Some layers magnify rounding errors, as when a token goes to another expert. `nudged` gives the reference's results
    for an input that is rounded anew, and the candidate may then differ about as much, in about as many rows. If it
    exchanges tensors with other ranks, `on_all_ranks` must make them all take the same decision.
    """
    errors = _errors(reference, candidate, floor, may_overflow)
    del candidate  # its gradients may be as large as a layer
    if on_all_ranks((errors.rows <= tolerance).all() & (errors.gradients <= tolerance).all()):
        return True
    if nudged is None:
        return False
    return on_all_ranks(_like_rounding(errors, _errors(reference, nudged(), floor, may_overflow), tolerance))


def objection(
    trial: Callable[[], bool], differs: str, fails: str, *, refusals: tuple[type[Exception], ...] = ()
) -> str | None:
    """Run a trial that ends in `agrees`, and return why its candidate cannot be trusted, or None if it can.

    The reason is `differs` if the results differ, and `fails` if the trial raises. An error of one of the
    types `refusals` is a reason in itself. Running out of memory is no verdict, so that error is raised.
    """
    try:
        return None if trial() else differs
    except Exception as error:  # an unknown model, compiler or library may fail in any way
        if out_of_memory(error):
            raise
        if isinstance(error, refusals):
            return str(error) or fails
        return f"{fails} ({cause_of(error)})"


def passes(trial: Callable[[], bool]) -> bool:
    """Return whether there is no `objection`, for callers that need no reason."""
    return objection(trial, "it differs", "it fails") is None


def cause_of(error: Exception) -> str:
    """Word an error in one line. The compiler wraps the error that tells what went wrong."""
    return first_line(getattr(error, "inner_exception", error))


def _errors(reference: Results, candidate: Results, floor: float, may_overflow: bool) -> _Errors:
    device = [*reference.outputs, *reference.gradients][0].device
    none = torch.zeros(0, device=device)

    rows = [none]
    for expected, found in zip(reference.outputs, candidate.outputs, strict=True):
        size = _norm(expected, dim=-1).clamp(min=floor)
        rows.append(_ratio(_norm(found - expected, dim=-1), size).flatten())

    gradients = none
    if reference.gradients:
        pairs = zip(reference.gradients, candidate.gradients, strict=True)
        differences = torch.stack([_norm(found - expected) for expected, found in pairs])
        sizes = torch.stack([_norm(expected) for expected in reference.gradients])
        noise = _GRADIENT_NOISE * sizes.nan_to_num(0.0, 0.0).max()
        gradients = _ratio(differences, sizes).masked_fill(differences <= noise, 0.0)
        if may_overflow:
            gradients = gradients.where(sizes.isfinite(), 0.0)

    if not may_overflow:
        return _Errors(torch.cat(rows), gradients)
    is_finite = torch.stack([output.isfinite().all() for output in reference.outputs]).all()
    return _Errors(torch.cat(rows).where(is_finite, 0.0), gradients.where(is_finite, 0.0))


def _norm(tensor: Tensor, dim: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=dim, dtype=torch.promote_types(tensor.dtype, torch.float32))


def _ratio(difference: Tensor, size: Tensor) -> Tensor:
    return (difference / size.clamp(min=torch.finfo(size.dtype).tiny)).float()


def _like_rounding(errors: _Errors, nudged: _Errors, tolerance: float) -> Tensor:
    """Return whether these errors are about as large and as many as those of a nudged input."""
    row_bound = (_NUDGED_ERROR_FACTOR * nudged.rows.max()).clamp(min=tolerance)
    gradient_bounds = (_NUDGED_ERROR_FACTOR * nudged.gradients).clamp(min=tolerance)
    share = (errors.rows > tolerance).float().mean()
    share_bound = _NUDGED_SHARE_FACTOR * (nudged.rows > tolerance).float().mean() + _SHARE_BY_CHANCE
    return (errors.rows <= row_bound).all() & (errors.gradients <= gradient_bounds).all() & (share <= share_bound)
