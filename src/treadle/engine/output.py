"""What a forward step returns, and the total over a batch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from treadle.errors import InputError


@dataclass
class Output:
    """One micro-batch's result. Losses and metrics are its share of the batch's: the engine adds them up."""

    loss: Tensor | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    aux_loss: Tensor | None = None  # trained on with the loss, and reported apart
    outputs: Any = None
    labels: Any = None

    @classmethod
    def of(cls, returned: Any) -> "Output":
        """A forward step may also return a loss alone, or a loss and a dict of metrics."""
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


@dataclass
class Totals:
    """A whole batch's result: sums of the losses and metrics, and the micro-batches' outputs and labels in order."""

    loss: float
    aux_loss: float | None
    metrics: dict[str, float]
    outputs: list[Any]
    labels: list[Any]

    @classmethod
    def of(cls, parts: Sequence[Output]) -> "Totals":
        return cls.joined([cls._of_one(part) for part in parts])

    @classmethod
    def _of_one(cls, part: Output) -> "Totals":
        return cls(
            loss=0.0 if part.loss is None else part.loss.item(),
            aux_loss=None if part.aux_loss is None else part.aux_loss.item(),
            metrics={name: value.item() if hasattr(value, "item") else value for name, value in part.metrics.items()},
            outputs=[] if part.outputs is None else [part.outputs],
            labels=[] if part.labels is None else [part.labels],
        )

    @classmethod
    def joined(cls, parts: Sequence["Totals"]) -> "Totals":
        metrics: dict[str, float] = defaultdict(int)
        for name, value in (pair for part in parts for pair in part.metrics.items()):
            metrics[name] += value
        aux = [part.aux_loss for part in parts if part.aux_loss is not None]
        outputs, labels = ([each for part in parts for each in getattr(part, key)] for key in ("outputs", "labels"))
        return cls(sum((part.loss for part in parts), 0.0), sum(aux) if aux else None, dict(metrics), outputs, labels)
