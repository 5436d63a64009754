"""The engine makes one update: it splits a batch, runs forward and backward, clips, and then updates or skips.

It knows nothing of tokens.
"""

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
from treadle.engine.optim.learning_rate import learning_rate, steps_of_warmup
from treadle.engine.optim.loss_scale import LossScale
from treadle.engine.optim.optimizer import Optimizer
from treadle.engine.options import Device, OptimOptions, Precision
from treadle.engine.output import Output, Totals
from treadle.engine.patterns import freeze, lr_scales, names_matching
from treadle.engine.randomness import RandomState
from treadle.engine.schedule import Schedule, accumulate
from treadle.engine.working_copies import outdate_working_copies, release_working_copies, using_working_copies
from treadle.errors import TreadleError, first_line, require
from treadle.timers import Timers

DEFAULT_LR = 1e-3


@dataclass(frozen=True)
class Update:
    """What one call of `Engine.step` did."""

    lr: float
    grad_norms: dict[str, float]  # of each trained model, before clipping
    skipped: bool  # a loss or a gradient was not finite, so neither the weights nor the learning rate moved

    def metrics(self) -> dict[str, float]:
        """Return the metrics to log. The first model's norm is `grad_norm`, and any other's is `NAME/grad_norm`."""
        metrics = {"grad_norm": 0.0}
        for number, (name, norm) in enumerate(self.grad_norms.items()):
            key = "grad_norm" if number == 0 else f"{name}/grad_norm"
            metrics[key] = norm
        metrics["lr"] = self.lr
        return metrics


@dataclass(frozen=True)
class ParameterSpec:
    """What every rank knows about a parameter, whether it holds the whole of it, a shard or nothing."""

    shape: torch.Size
    trained: bool


class Engine:
    """Models with their optimizers, learning rate and precision.

    `models` is one module or a dict of named ones; a model trains where its parameters require gradients.
    `split(batch)` gives the micro-batches (by default, the batch is the only one), and
    `forward_step(models, micro_batch)` gives each one's share of the loss. `lr_factors` scales the learning rate of
    some models, by name.

    `conditional_weights(model)` gives sets of names of weights that a batch may leave unused, such as single experts.
    Depending on the layout, those get no gradient or one of zeros. In both cases the optimizer passes over them.

    Without `keeps_working_copies`, a weight is cast to 16 bits for each matmul, which is slower but needs less memory.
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
        conditional_weights: Callable[[nn.Module], Sequence[set[str]]] = lambda model: (),
        keeps_working_copies: bool = True,
    ) -> None:
        self.optim = _with_defaults(optim)
        self.models = dict(models) if isinstance(models, Mapping) else {"model": models}
        self.device = choose_device(device)
        self.dtype = choose_dtype(precision, self.device)
        self.updates = 0
        self.timers = timers or Timers()
        # A trainer sets this. It is called when memory runs out, and returns whether it made the micro-batches smaller.
        self.shrink: Callable[[], bool] | None = None
        self._models_as_given = models
        # For language tasks, these two are `MicroBatcher.forward` and `MicroBatcher.split`; see run/models.py.
        self._forward_step = forward_step
        self._split = split
        self._schedule = schedule
        self._keeps_working_copies = keeps_working_copies and self.dtype != torch.float32
        self._loss_scale = LossScale(enabled=self.dtype == torch.float16)
        self._losses_are_finite = True  # in all passes since the last update
        self._snapshots: list[ModuleSnapshot] | None = None  # taken before this update's first pass

        # Look at the parameters before the models are placed, since a rank may hold only some of them afterwards.
        freeze(self.models.values(), self.optim.freeze)
        no_decay = names_matching(self.models, self.optim.no_decay, flag="--optim.no_decay")
        scales = lr_scales(self.models, self.optim.lr_scale)
        self.parameter_specs = {name: _parameter_specs(model) for name, model in self.models.items()}
        self._conditional_weights = {name: conditional_weights(model) for name, model in self.models.items()}
        self._place_models()

        lr_factors = lr_factors or {}
        self.optimizers: dict[str, Optimizer] = {}
        for name, model in self.models.items():
            if any(spec.trained for spec in self.parameter_specs[name].values()):
                self.optimizers[name] = Optimizer(
                    model,
                    self.optim,
                    lr_factor=lr_factors.get(name, 1.0),
                    lr_scales=scales[name],
                    no_decay=no_decay[name],
                    dtype=self.dtype,
                    device=self.device,
                )
        self.train()

    def _place_models(self) -> None:
        for model in self.models.values():
            model.to(self.device)

    def train(self) -> None:
        """Put the trained models in training mode. Frozen ones stay in evaluation mode."""
        for name, model in self.models.items():
            model.train(name in self.optimizers)

    def eval(self) -> None:
        """Put all models in evaluation mode."""
        for model in self.models.values():
            model.eval()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put all models in evaluation mode inside the block, and then give each module back the mode that it had."""
        was_training: list[tuple[nn.Module, bool]] = []
        for model in self.models.values():
            was_training += [(module, module.training) for module in model.modules()]
        self.eval()
        try:
            yield
        finally:
            for module, training in was_training:
                module.training = training

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the autocast context in which forward passes run. In float32 it turns autocast off."""
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, dtype=self.dtype)

    def holding_weights(self) -> AbstractContextManager[None]:
        """Return a context in which only the engine changes the weights, so that all passes share one 16-bit cast."""
        return using_working_copies(self._weights() if self._keeps_working_copies else ())

    def _weights(self) -> Iterator[nn.Parameter]:
        for model in self.models.values():
            yield from model.parameters()

    def run(self, batch: Any, *, forward_only: bool = False) -> Totals:
        """Run all micro-batches of a batch, and add to the gradients unless `forward_only` is set."""
        if not forward_only and self._snapshots is None:
            self._snapshots = [ModuleSnapshot(self.models[name]) for name in self.optimizers]
        with self.holding_weights():
            outputs = self._run_until_it_fits(batch, forward_only=forward_only)
        if self.device.type == "cuda":
            with self.timers("device"):  # The passes have only queued their work, and the copies of their results.
                torch.cuda.synchronize(self.device)
        totals = self._total(outputs)
        if not forward_only and not math.isfinite(totals.loss + (totals.aux_loss or 0)):
            self._losses_are_finite = False
        return totals

    def _run_until_it_fits(self, batch: Any, *, forward_only: bool) -> list[Output]:
        """Run the batch's passes. Whenever memory runs out, undo them and try again with smaller micro-batches."""
        if self.shrink is None:
            return self._run_passes(batch, forward_only=forward_only)
        random_state = RandomState(self.device)
        while True:
            try:
                return self._run_passes(batch, forward_only=forward_only)
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                if not self.shrink():
                    raise _out_of_memory_error("even with the smallest micro-batches", error) from None
            random_state.restore()
            if not forward_only:
                self._undo_passes()

    def _run_passes(self, batch: Any, *, forward_only: bool) -> list[Output]:
        if not forward_only and self.device.type == "cuda":
            for optimizer in self.optimizers.values():
                optimizer.reserve_state_memory()
        if self.dtype != torch.float32 and not self._keeps_working_copies:
            release_working_copies(self._weights())  # A sampler may have left some.
        backward = None if forward_only else self._backward
        with torch.set_grad_enabled(not forward_only):
            micro_batches = self._split(batch)

            def forward(micro_batch: Any) -> Output:
                output = self._forward(micro_batch)
                if self.device.type != "cpu" and micro_batch is micro_batches[-1]:
                    # A GPU's memory is scarce. Each copy now lives only until the backward pass has read it.
                    release_working_copies(self._weights())
                return output

            return self._schedule(micro_batches, forward, backward)

    def _total(self, outputs: Sequence[Output]) -> Totals:
        return Totals.of(outputs)

    def _forward(self, micro_batch: Any) -> Output:
        with self.timers("forward"), self.autocast():
            return Output.of(self._forward_step(self._models_as_given, micro_batch))

    def _backward(self, output: Output) -> None:
        losses = [loss for loss in (output.loss, output.aux_loss) if loss is not None and loss.requires_grad]
        if losses:
            with self.timers("backward"):
                torch.autograd.backward([loss * self._loss_scale.factor for loss in losses])
        # A used graph is small, but it lies all over the heap, and the next micro-batch could not reuse the gaps.
        output.detach_()

    def step(self) -> Update:
        """Clip the gradients and update the weights, or skip if anything is not finite. Then clear the gradients."""
        lr = learning_rate(self.optim, self.updates)
        with self.timers("update"):
            for optimizer in self.optimizers.values():
                optimizer.finish_sparse_gradients(must_be_dense=self.mesh.devices is not None)
            self._finish_gradients()
            for name, optimizer in self.optimizers.items():
                self._drop_unused_gradients(name)
                optimizer.multiply_gradients(1 / self._loss_scale.factor)
            grad_norms = {name: self._grad_norm(name) for name in self.optimizers}
            gradients_are_finite = all(math.isfinite(norm) for norm in grad_norms.values())
            skipped = not (self._losses_are_finite and gradients_are_finite)
            if not skipped:
                self._update_weights(lr, grad_norms)
            self._loss_scale.update(skipped=skipped)
            self.zero_grad()
        return Update(lr=lr, grad_norms=grad_norms, skipped=skipped)

    def _update_weights(self, lr: float, grad_norms: Mapping[str, float]) -> None:
        outdate_working_copies(self._weights())
        try:
            for name, optimizer in self.optimizers.items():
                optimizer.step(lr, grad_norms[name])
        except RuntimeError as error:
            if out_of_memory(error):  # The update cannot be tried again, because some weights may have moved.
                raise _out_of_memory_error("in the optimizer's update", error) from None
            raise
        self.updates += 1
        self._snapshots = None

    def _finish_gradients(self) -> None:
        """Give gradients of zero to a trained model that got none, as when a batch had nothing to learn from."""
        for optimizer in self.optimizers.values():
            if not optimizer.grads():
                for parameter in optimizer.parameters.values():
                    parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)

    def _drop_unused_gradients(self, name: str) -> None:
        """Remove the gradients of each set of a model's conditional weights in which no rank has anything but zeros."""
        weight_sets = self._conditional_weights[name]
        if not weight_sets:
            return
        optimizer = self.optimizers[name]
        used = set().union(*self.mesh.ranks.gather(optimizer.names_with_nonzero_gradients()))
        for weight_names in weight_sets:
            if used.isdisjoint(weight_names):
                for key in weight_names & optimizer.parameters.keys():
                    optimizer.parameters[key].grad = None

    def _grad_norm(self, name: str) -> float:
        return math.sqrt(self.optimizers[name].squared_norm())

    def zero_grad(self) -> None:
        """Forget the passes since the last update: their gradients, and what they did to running statistics."""
        self._undo_passes()
        self._losses_are_finite = True
        self._snapshots = None

    def release_reserved_memory(self) -> None:
        """Free the GPU memory that `run` has held back for the optimizers' first update, until the next `run`."""
        for optimizer in self.optimizers.values():
            optimizer.release_reserved_memory()

    def _undo_passes(self) -> None:
        for model in self.models.values():
            model.zero_grad()
        for snapshot in self._snapshots or ():
            snapshot.restore()

    def state_dict(self) -> dict[str, Any]:
        """Return all that training changes: trained weights, buffers and optimizer state, but no frozen weights."""
        weights = {name: self._trained_weights(name) | saved_buffers(self.models[name]) for name in self.optimizers}
        return {
            "weights": weights,
            "extra": {name: extra_state(self.models[name]) for name in self.optimizers},
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "updates": self.updates,
            "loss_scale": self._loss_scale.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        outdate_working_copies(self._weights())
        for name, optimizer in self.optimizers.items():
            saved_weights = state["weights"][name]
            for key, weight in self._trained_weights(name).items():
                weight.copy_(saved_weights[key])
            load_buffers(self.models[name], saved_weights, self.device)
            load_extra_state(self.models[name], state["extra"][name])
            optimizer.load_state_dict(state["optimizers"][name])
        self.updates = state["updates"]
        self._loss_scale.load_state_dict(state["loss_scale"])

    def load_targets(self, outline: Mapping[str, Any]) -> dict[str, Any]:
        """Return the tensors into which this rank reads its part of a checkpoint, in the form of a `state_dict`.

        `outline` is the saved state with a meta tensor in the place of each tensor.
        """
        weights = {}
        optimizers = {}
        for name, optimizer in self.optimizers.items():
            saved = outline["weights"][name]
            buffers = {key: saved[key] for key in buffer_names(self.models[name]) if key in saved}
            weights[name] = self._trained_weights(name) | buffers
            optimizers[name] = optimizer.empty_state(outline["optimizers"][name])
        return {**outline, "weights": weights, "optimizers": optimizers}

    def whole_weights(self, name: str, *, trained_only: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield one model's weights by name, unsharded. All ranks must iterate together."""
        for key, weight in self.models[name].named_parameters():
            if weight.requires_grad or not trained_only:
                yield key, weight.detach()

    def parameter_count(self, name: str, *, trained_only: bool = False) -> int:
        """Return the number of parameters in the whole of one model, however it is spread over ranks."""
        specs = self.parameter_specs[name].values()
        return sum(spec.shape.numel() for spec in specs if spec.trained or not trained_only)

    def _trained_weights(self, name: str) -> dict[str, Tensor]:
        return {key: weight.detach() for key, weight in self.optimizers[name].parameters.items()}

    def to_json(self) -> str:
        """Return a summary of the engine's state for a person to read. `print(engine)` shows the same."""
        models = {}
        for name, model in self.models.items():
            models[name] = {
                "parameters": self.parameter_count(name),
                "trained": self.parameter_count(name, trained_only=True),
                "mode": "train" if model.training else "eval",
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


def _with_defaults(optim: OptimOptions | None) -> OptimOptions:
    """Return the options with a learning rate, and a warm-up in steps. Refuse a schedule whose length is unknown."""
    if optim is None:
        optim = OptimOptions(schedule="constant")
    require(
        optim.schedule == "constant" or optim.decay_steps,
        f"A {optim.schedule} schedule needs --optim.decay_steps where the run's length is not known beforehand. "
        "Set it, or use --optim.schedule constant.",
    )
    optim = replace(optim, warmup_steps=steps_of_warmup(optim.warmup_steps, length=optim.decay_steps))
    if optim.lr is None:
        return replace(optim, lr=DEFAULT_LR)
    return optim


def _parameter_specs(model: nn.Module) -> dict[str, ParameterSpec]:
    return {key: ParameterSpec(weight.shape, trained=weight.requires_grad) for key, weight in model.named_parameters()}


def _out_of_memory_error(when: str, error: Exception) -> TreadleError:
    return TreadleError(
        f"Out of memory {when}. Train fewer parameters, or use a device with more memory. {first_line(error)}"
    )
