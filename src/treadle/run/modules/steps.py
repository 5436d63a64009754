"""A user's hooks as the engine's split and forward step, and as evaluators."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.ranks import Ranks
from treadle.engine.engine import Engine
from treadle.engine.output import Output
from treadle.errors import require
from treadle.internals.torch import tree_map
from treadle.run.modules.datasets import UserData
from treadle.tasks.options import Fit

ForwardStep = Callable[[Any, Any], Output | Tensor | tuple[Tensor, Mapping[str, Any]]]


@dataclass(frozen=True)
class _HeldOut:
    examples: list[Any]


@dataclass
class Steps:
    """The functions that were passed to `fit`, and the size of a micro-batch, which falls when memory runs out."""

    forward_step: ForwardStep
    eval_step: Callable[[Any, Any], Mapping[str, Any]] | None
    reduce_metrics: Callable[[dict[str, Any]], Mapping[str, float]] | None
    collate: Callable[[list[Any]], Any]
    count: Callable[[Any], float]
    size: int
    device: torch.device
    ranks: Ranks

    def split(self, batch: list[Any] | _HeldOut) -> list[tuple[Any, float, int]]:
        """Each micro-batch with its weight. Held-out weights are divided later, by the count of the whole set."""
        held_out = isinstance(batch, _HeldOut)
        examples = batch.examples if isinstance(batch, _HeldOut) else batch
        total = 1 if held_out else sum(self.ranks.gather(sum(map(self.count, examples))))
        parts = [examples[start : start + self.size] for start in range(0, len(examples), self.size)]
        weighed = ((part, sum(map(self.count, part))) for part in parts)
        gathering = held_out and self.eval_step is not None
        return [
            (self.collate(part), count and count / total, len(part) * gathering)
            for part, count in weighed
            if count or gathering
        ]

    def forward(self, model: nn.Module, micro_batch: tuple[Any, float, int]) -> Output:
        batch, weight, gathered = micro_batch
        batch = tree_map(lambda leaf: leaf.to(self.device) if hasattr(leaf, "to") else leaf, batch)
        if gathered and self.eval_step:
            return Output(
                outputs={name: _per_example(value, gathered) for name, value in self.eval_step(model, batch).items()}
            )
        output = Output.of(self.forward_step(model, batch))
        require(output.loss is not None, "The forward step returned no loss.")
        loss, aux_loss = (None if each is None else each * weight for each in (output.loss, output.aux_loss))
        return Output(loss, {name: value * weight for name, value in output.metrics.items()}, aux_loss)

    def shrink(self) -> str | None:
        if self.size == 1:
            return None
        self.size //= 2
        return f"micro-batches of {self.size}"

    def evaluate(
        self, engine: Engine, options: Fit, check_stop: Callable[[], None], data: UserData
    ) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        outputs = defaultdict(list)
        seen, weight, rest = 0, 0.0, islice(data, options.eval.max_examples)
        while examples := list(islice(rest, options.batch_size)):
            self.ranks.each(check_stop)
            totals = engine.run(_HeldOut(self.ranks.share_of(examples)), forward_only=True)
            seen, weight = seen + len(examples), weight + sum(map(self.count, examples))
            for name, value in {"loss": totals.loss, **totals.metrics}.items():
                sums[name] += value
            for name, value in (pair for output in totals.outputs for pair in output.items()):
                outputs[name].append(value)
        if not self.eval_step:
            return {"examples": seen} | {name: total / weight for name, total in sums.items() if weight}
        gathered = {name: _joined(parts) for name, parts in outputs.items()}
        reduce = self.reduce_metrics or _means
        return {"examples": seen} | {name: float(value) for name, value in reduce(gathered).items()}


def _means(gathered: dict[str, Any]) -> Mapping[str, float]:
    return {name: torch.as_tensor(values).double().mean().item() for name, values in gathered.items()}


def _per_example(value: Any, examples: int) -> Tensor | list[Any]:
    """One number stands for each example of its micro-batch, so that a mean over the set is the right one."""
    if isinstance(value, list | tuple):
        return list(value)
    tensor = torch.as_tensor(value).detach().cpu()
    return tensor.expand(examples) if tensor.ndim == 0 else tensor


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], Tensor) and len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(parts)
    return [item for part in parts for item in part]
