"""One update: split, forward and backward, clip, then update or skip. It knows nothing of tokens."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.mesh import Mesh
from treadle.engine.hardware import choose_device, choose_dtype, out_of_memory
from treadle.engine.module_state import (
    ModuleSnapshot,
    buffer_names,
    extra_state,
    load_buffers,
    load_extra_state,
    saved_buffers,
)
from treadle.engine.optim.learning_rate import learning_rate
from treadle.engine.optim.loss_scale import LossScale
from treadle.engine.optim.optimizer import Optimizer
from treadle.engine.options import Device, OptimOptions, Precision
from treadle.engine.output import Output, Totals
from treadle.engine.patterns import freeze, names_matching
from treadle.engine.randomness import RandomState
from treadle.engine.schedule import Schedule, accumulate
from treadle.errors import TreadleError, first_line, require
from treadle.internals.torch import tree_map_only
from treadle.timers import Timers

DEFAULT_LR = 1e-3


@dataclass(frozen=True)
class Update:
    """What `Engine.step` did."""

    lr: float
    grad_norms: dict[str, float]  # of each trained model, before clipping
    skipped: bool  # a loss or a gradient was not finite, so nothing moved and the schedule holds

    def metrics(self) -> dict[str, float]:
        """The first model's norm is the `grad_norm`; any other's goes under its name."""
        names = ["grad_norm", *(f"{name}/grad_norm" for name in list(self.grad_norms)[1:])]
        return {"grad_norm": 0.0, **dict(zip(names, self.grad_norms.values(), strict=False)), "lr": self.lr}


class Engine:
    """Models with their optimizers, learning rate and precision.

    `models` is one module or a dict of named ones; a model trains where its parameters require gradients.
    `split(batch)` gives the micro-batches (by default, the batch is the only one), and
    `forward_step(models, micro_batch)` gives each one's share of the loss. `lr_factors` scales the learning rate of
    some models, by name.
    """

    mesh = Mesh()

    def __init__(
        self,
        models: nn.Module | Mapping[str, nn.Module],
        forward_step: Callable[[Any, Any], Output | Tensor | tuple[Tensor, Mapping[str, Any]]],
        *,
        split: Callable[[Any], Sequence[Any]] = lambda batch: [batch],
        optim: OptimOptions | None = None,
        schedule: Schedule = accumulate,
        device: Device = "auto",
        precision: Precision = "auto",
        timers: Timers | None = None,
        lr_factors: Mapping[str, float] | None = None,
    ) -> None:
        optim = optim or OptimOptions(schedule="constant")
        require(
            optim.schedule == "constant" or optim.decay_steps,
            f"A {optim.schedule} schedule needs --optim.decay_steps where the run's length is not known beforehand. "
            "Set it, or use --optim.schedule constant.",
        )
        self.optim = replace(optim, lr=DEFAULT_LR) if optim.lr is None else optim
        self.models = dict(models) if isinstance(models, Mapping) else {"model": models}
        self.device = choose_device(device)
        self.dtype = choose_dtype(precision, self.device)
        self.updates = 0
        self.timers = timers or Timers()
        # Set by a trainer. Called when memory runs out; returns whether the split has become finer.
        self.shrink: Callable[[], bool] | None = None
        self._given, self._forward_step, self._split, self._schedule = models, forward_step, split, schedule
        self._finite = True
        self._snapshots: list[ModuleSnapshot] | None = None  # from before this update's first pass

        freeze(self.models.values(), optim.freeze)
        no_decay = names_matching(self.models, optim.no_decay, "--optim.no_decay")
        scales: dict[str, dict[str, float]] = {name: {} for name in self.models}
        for pattern, scale in reversed(optim.lr_scale.items()):
            for name, keys in names_matching(self.models, pattern, "--optim.lr_scale").items():
                scales[name] |= dict.fromkeys(keys, scale)
        # Each weight's shape and whether it trains, taken while this rank still has them all.
        self.catalogue = {
            name: {key: (weight.shape, weight.requires_grad) for key, weight in model.named_parameters()}
            for name, model in self.models.items()
        }
        self._place()
        self.optimizers = {
            name: Optimizer(model, self.optim, scales[name], no_decay[name], self.dtype, self.device)
            for name, model in self.models.items()
            if any(trained for _, trained in self.catalogue[name].values())
        }
        for name, optimizer in self.optimizers.items():
            optimizer.lr_scale = (lr_factors or {}).get(name, 1.0)
        self._loss_scale = LossScale(self.dtype == torch.float16)
        self.train()

    def _place(self) -> None:
        for model in self.models.values():
            model.to(self.device)

    def train(self) -> None:
        """Put the trained models in training mode. Frozen ones stay in evaluation mode."""
        for name, model in self.models.items():
            model.train(name in self.optimizers)

    def eval(self) -> None:
        for model in self.models.values():
            model.eval()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode inside the block. Afterwards every module is in the mode it was in."""
        modes = [(module, module.training) for model in self.models.values() for module in model.modules()]
        self.eval()
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training

    def autocast(self) -> AbstractContextManager[Any]:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def run(self, batch: Any, *, forward_only: bool = False) -> Totals:
        """Run the schedule over a batch, adding to the gradients unless `forward_only`."""
        if not forward_only and self._snapshots is None:
            self._snapshots = [ModuleSnapshot(self.models[name]) for name in self.optimizers]
        start = RandomState(self.device) if self.shrink else None
        while True:
            try:
                if not forward_only and self.device.type == "cuda":
                    for optimizer in self.optimizers.values():
                        optimizer.reserve()
                with torch.set_grad_enabled(not forward_only):
                    outputs = self._schedule(
                        self._split(batch), self._forward, None if forward_only else self._backward
                    )
                break
            except RuntimeError as error:
                if not (self.shrink and out_of_memory(error)):
                    raise
                if not self.shrink():
                    raise _no_room("even with the smallest micro-batches", error) from None
            assert start is not None
            start.restore()
            if not forward_only:
                self._undo()
        if self.device.type == "cuda":
            with self.timers("device"):  # the passes only queued their work, and their results on the way back
                torch.cuda.synchronize(self.device)
        totals = self._total(outputs)
        self._finite &= forward_only or math.isfinite(totals.loss + (totals.aux_loss or 0))
        return totals

    def _total(self, outputs: Sequence[Output]) -> Totals:
        return Totals.of(outputs)

    def _forward(self, micro_batch: Any) -> Output:
        with self.timers("forward"), self.autocast():
            return Output.of(self._forward_step(self._given, micro_batch))

    def _backward(self, output: Output) -> None:
        losses = [loss for loss in (output.loss, output.aux_loss) if loss is not None and loss.requires_grad]
        if losses:
            with self.timers("backward"):
                torch.autograd.backward([loss * self._loss_scale.factor for loss in losses])
        # A spent graph is small, but it lies all over the heap, and the next micro-batch could not reuse the gaps.
        vars(output).update(tree_map_only(Tensor, Tensor.detach, vars(output)))

    def step(self) -> Update:
        """Clip the gradients and update the weights, or skip if anything is not finite. Then clear the gradients."""
        lr = learning_rate(self.optim, self.updates)
        with self.timers("update"):
            for parameter in (each for optimizer in self.optimizers.values() for each in optimizer.parameters.values()):
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
            self._finish_gradients()
            for optimizer in self.optimizers.values():
                optimizer.multiply_gradients(1 / self._loss_scale.factor)
            norms = {name: self._grad_norm(name) for name in self.optimizers}
            skipped = not (self._finite and all(map(math.isfinite, norms.values())))
            if not skipped:
                self._update(lr, norms)
            self._loss_scale.update(skipped=skipped)
            self.zero_grad()
        return Update(lr, norms, skipped)

    def _update(self, lr: float, norms: Mapping[str, float]) -> None:
        try:
            for name, optimizer in self.optimizers.items():
                optimizer.step(lr, norms[name])
        except RuntimeError as error:
            if out_of_memory(error):  # no retry: some weights may have moved
                raise _no_room("in the optimizer's update", error) from None
            raise
        self.updates += 1
        self._snapshots = None

    def _finish_gradients(self) -> None:
        for optimizer in self.optimizers.values():
            if not optimizer.grads():  # nothing to learn from is a gradient of zero
                for parameter in optimizer.parameters.values():
                    parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)

    def _grad_norm(self, name: str) -> float:
        return math.sqrt(self.optimizers[name].squared_norm())

    def zero_grad(self) -> None:
        """Forget the passes since the last update: their gradients, and what they did to running statistics."""
        self._undo()
        self._finite, self._snapshots = True, None

    def _undo(self) -> None:
        for model in self.models.values():
            model.zero_grad()
        for snapshot in self._snapshots or ():
            snapshot.restore()

    def state_dict(self) -> dict[str, Any]:
        """All that training changes: trained weights, buffers and optimizer state. Frozen weights are left out."""
        return {
            "weights": {name: self._trained(name) | saved_buffers(self.models[name]) for name in self.optimizers},
            "extra": {name: extra_state(self.models[name]) for name in self.optimizers},
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "updates": self.updates,
            "loss_scale": self._loss_scale.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            for key, weight in self._trained(name).items():
                weight.copy_(state["weights"][name][key])
            load_buffers(self.models[name], state["weights"][name], self.device)
            load_extra_state(self.models[name], state["extra"][name])
            optimizer.load_state_dict(state["optimizers"][name])
        self.updates = state["updates"]
        self._loss_scale.load_state_dict(state["loss_scale"])

    def room_for(self, outline: Mapping[str, Any]) -> dict[str, Any]:
        """Tensors to load a checkpoint into: the saved state's `outline`, cut down to this rank's part."""
        weights = {}
        for name in self.optimizers:
            saved = outline["weights"][name]
            weights[name] = self._trained(name) | {
                key: saved[key] for key in buffer_names(self.models[name]) & set(saved)
            }
        return {
            **outline,
            "weights": weights,
            "optimizers": {name: each.room_for(outline["optimizers"][name]) for name, each in self.optimizers.items()},
        }

    def whole_weights(self, name: str, *, trained_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield one model's weights by name, unsharded. All ranks must iterate together."""
        for key, weight in self.models[name].named_parameters():
            if weight.requires_grad or not trained_only:
                yield key, weight.detach()

    def parameter_count(self, name: str, *, trained_only: bool = False) -> int:
        return sum(shape.numel() for shape, trained in self.catalogue[name].values() if trained or not trained_only)

    def _trained(self, name: str) -> dict[str, Tensor]:
        return {key: weight.detach() for key, weight in self.optimizers[name].parameters.items()}

    def to_json(self) -> str:
        """The engine's state for a person to read. `print(engine)` shows the same."""
        models = {
            name: {
                "parameters": self.parameter_count(name),
                "trained": self.parameter_count(name, trained_only=True),
                "mode": "train" if model.training else "eval",
            }
            for name, model in self.models.items()
        }
        summary = {
            "models": models,
            "device": str(self.device),
            "precision": str(self.dtype).removeprefix("torch."),
            "updates": self.updates,
            "lr": learning_rate(self.optim, self.updates),
            "loss_scale": self._loss_scale.factor,
            "optim": asdict(self.optim),
        }
        return json.dumps(summary, indent=2)

    __str__ = to_json


def _no_room(where: str, error: Exception) -> TreadleError:
    return TreadleError(
        f"Out of memory {where}. Train fewer parameters, or use a device with more memory. {first_line(error)}"
    )
