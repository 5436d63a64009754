"""What a forward step returns, and the total over a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from treadle.errors import InputError
from treadle.internals.torch import tree_map_only


@dataclass
class Output:
    """One micro-batch's result. Losses and metrics are its share of the batch's: the engine adds them up."""

    loss: Tensor | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    aux_loss: Tensor | None = None  # It is added to the loss for training, but reported on its own.
    outputs: Any = None
    labels: Any = None

    @classmethod
    def of(cls, returned: Any) -> "Output":
        """Convert what a forward step returned: an `Output`, a loss alone, or a loss and a dict of metrics."""
        match returned:
            case Output():
                output = returned
            case Tensor():
                output = cls(returned)
            case (Tensor() as loss, Mapping() as metrics):
                output = cls(loss, metrics)
            case _:
                raise InputError(
                    f"The forward step returned a {type(returned).__name__}. "
                    "Return a loss tensor, a (loss, metrics) pair, or a treadle.Output."
                )
        if output.loss is not None and output.loss.numel() != 1:
            raise InputError(f"The forward step's loss has shape {tuple(output.loss.shape)}. Reduce it to one number.")
        return output

    def detach_(self) -> None:
        """Detach every tensor in this output from its autograd graph, in place."""
        detached_fields = tree_map_only(Tensor, Tensor.detach, vars(self))
        vars(self).update(detached_fields)


@dataclass
class Totals:
    """A whole batch's result: sums of the losses and metrics, and the micro-batches' outputs and labels in order."""

    loss: float = 0.0
    aux_loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    outputs: list[Any] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Sequence["Output | Totals"]) -> "Totals":
        """Add up micro-batches' outputs, or ranks' totals."""
        total = cls()
        for part in parts:
            if part.loss is not None:
                total.loss += _number(part.loss)
            if part.aux_loss is not None:
                total.aux_loss = (total.aux_loss or 0) + _number(part.aux_loss)
            for name, value in part.metrics.items():
                total.metrics[name] = total.metrics.get(name, 0) + _number(value)
            if isinstance(part, Totals):
                total.outputs += part.outputs
                total.labels += part.labels
                continue
            if part.outputs is not None:
                total.outputs.append(part.outputs)
            if part.labels is not None:
                total.labels.append(part.labels)
        return total


def _number(value: Any) -> Any:
    """Return the Python number in a tensor or a NumPy scalar, and any other value as it is."""
    return value.item() if hasattr(value, "item") else value
