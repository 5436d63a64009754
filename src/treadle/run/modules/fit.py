"""`treadle.fit`: the same loop for any `nn.Module`, data set and loss."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import default_collate

from treadle.checkpoint.restore import find_checkpoint
from treadle.distributed.launch import spread
from treadle.distributed.layout import Layout, choose_layout, given_ranks
from treadle.distributed.mesh import Mesh
from treadle.engine.engine import DEFAULT_LR, Engine
from treadle.engine.hardware import choose_device, choose_dtype
from treadle.engine.mesh_engine import MeshEngine
from treadle.engine.module_state import buffer_names, extra_state, load_buffers, load_extra_state, saved_buffers
from treadle.engine.patterns import freeze
from treadle.engine.randomness import seeded
from treadle.engine.schedule import Schedule, accumulate
from treadle.errors import require
from treadle.loop.callback import Callback
from treadle.model.forward.compiled_blocks import can_compile
from treadle.model.loading.export import publish
from treadle.model.options import Dtype
from treadle.run.lifecycle import LoopParts, Result, open_run, require_validation
from treadle.run.modules.datasets import BatchSource, UserData, digest_of, named_sets
from treadle.run.modules.steps import ForwardStep, Steps
from treadle.run.out_of_memory import restarting
from treadle.seeds import derive_seed
from treadle.tasks.options import Fit

logger = logging.getLogger(__name__)


def fit(
    model: nn.Module | Callable[[], nn.Module],
    data: Any,
    forward_step: ForwardStep,
    options: Fit | None = None,
    *,
    valid: Any = None,
    test: Any = None,
    collate: Callable[[list[Any]], Any] = default_collate,
    count: Callable[[Any], float] = lambda example: 1,
    eval_step: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    reduce_metrics: Callable[[dict[str, Any]], Mapping[str, float]] | None = None,
    after_load: Callable[[Any], object] | None = None,
    callbacks: Sequence[Callback] = (),
    schedule: Schedule = accumulate,
) -> Result:
    """Train a module, or continue the run in `options.out`.

    `model` and the data sets may be functions that make them, which are called under the run's seed.
    `valid` and `test` may be dicts of named sets. `forward_step(model, collate(examples))` returns the mean
    loss of those examples, with metrics if it has any; `count(example)` is how many terms an example adds
    to that mean, such as its tokens. `eval_step(model, batch)` returns values for each example instead,
    and `reduce_metrics` gets them gathered over the whole set. `after_load(model)` runs once the model is
    on its device and has any saved weights.
    """
    options = options or Fit()
    require(eval_step or not reduce_metrics, "reduce_metrics needs an eval_step, whose outputs it reduces.")
    require_validation(options, given=valid is not None)
    device = choose_device(options.device)
    layout = choose_layout(options.parallel, device, _obstacle).replicated()
    launched = layout.size > 1 and not given_ranks()

    def build() -> nn.Module:
        with seeded(derive_seed(options.seed, "weights"), torch.device("cpu")):
            module = model if isinstance(model, nn.Module) else model()
        require(isinstance(module, nn.Module), f"The model is a {type(module).__name__}, and not an nn.Module.")
        require(
            not any(map(nn.parameter.is_lazy, module.parameters())),
            "The model has lazy parameters. Run it once on an example, so that they get their shapes.",
        )
        freeze([module], options.optim.freeze)
        _widen(module, everything=choose_dtype(options.precision, device) == torch.float32)
        return module

    def loaded(module: nn.Module) -> None:
        if after_load:
            with seeded(derive_seed(options.seed, "after_load"), device):
                after_load(module)

    def train(options: Fit, mesh: Mesh) -> Result:
        with open_run(options, mesh) as run:
            with run.timers("setup/data"):
                examples = UserData(data, options.seed)
                source = BatchSource(examples, options.batch_size, options.seed, mesh.ranks, shuffle=options.shuffle)
                run.check({"the training data": examples.identity(), "shuffle": str(options.shuffle)})
            with run.timers("setup/model"):
                module = build()
                run.check(mesh.ranks.decide(lambda: _identity(module)))
            optim = run.schedule(source.steps_in, DEFAULT_LR)
            asked, size = run.pinned.get("micro_batch_size", (None, None))
            if options.micro_batch_size != asked or size is None:
                asked, size = options.micro_batch_size, options.micro_batch_size or options.batch_size
            own_device = choose_device(options.device)
            steps = Steps(forward_step, eval_step, reduce_metrics, collate, count, size, own_device, mesh.ranks)
            engine = (partial(MeshEngine, mesh=mesh) if layout.size > 1 else Engine)(
                module,
                torch.compile(steps.forward) if options.compile and can_compile(device) else steps.forward,
                split=steps.split,
                optim=optim,
                schedule=schedule,
                device=options.device,
                precision=options.precision,
                timers=run.timers,
            )
            require(engine.optimizers, "The model has no parameter that requires a gradient.")
            if run.nothing_to_do((run.folder.path / "model").exists) and run.folder.checkpoint:
                load_weights(module, run.folder.path)
                loaded(module)
            else:
                valid_sets, test_sets = named_sets(valid, options.seed), named_sets(test, options.seed)
                evaluate = partial(steps.evaluate, engine, options, run.stop_request.check)
                compared = {name: each.identity() for name, each in valid_sets.items()}
                parts = LoopParts(
                    engine,
                    source,
                    valid={name: partial(evaluate, each) for name, each in valid_sets.items()},
                    test={name: partial(evaluate, each) for name, each in test_sets.items()},
                    valid_identity=str(compared),
                    begin=partial(loaded, module),
                    export=lambda _: publish(run.folder.path / "model", partial(_save, module, options.export.dtype)),
                    micro_batch_size=lambda: steps.size,
                    shrink=steps.shrink,
                    pinned=lambda: {"micro_batch_size": [asked, steps.size]},
                )
                frozen = any(not weight.requires_grad for weight in module.parameters())
                run.train(replace(options, optim=optim), parts, callbacks, {"frozen": frozen})
            return replace(run.result(), model=None if launched else module)

    def start(options: Fit) -> Result:
        return spread(layout, device, options.parallel.timeout, partial(train, options))

    result = restarting(start, options)
    if launched:
        result = replace(result, model=build().to(device))
        if result.step:
            load_weights(result.model, result.folder)
        loaded(result.model)
    return result


def _save(module: nn.Module, dtype: Dtype, folder: Path) -> None:
    """A tied weight is written under each of its names. Extra state that is no tensor stays in the checkpoints."""
    tensors = {key: t for key, t in module.state_dict().items() if isinstance(t, torch.Tensor)}
    if dtype != "float32":  # the default leaves each tensor in its own type
        tensors = {key: t.to(getattr(torch, dtype)) if t.is_floating_point() else t for key, t in tensors.items()}
    save_file({key: t.cpu().contiguous().clone() for key, t in tensors.items()}, folder / "model.safetensors")


def _widen(module: nn.Module, *, everything: bool) -> None:
    """Make 16-bit trained weights float32, or updates would be rounded away. Without autocast, `everything` must be."""
    narrow = [
        each for each in (*module.parameters(), *module.buffers()) if each.dtype in (torch.float16, torch.bfloat16)
    ]
    if any(each.requires_grad for each in narrow):
        for tensor in narrow:
            if tensor.requires_grad or everything:
                tensor.data = tensor.data.float()


def _obstacle(layout: Layout) -> str | None:
    return "a model of your own can only be replicated" if layout.replicated().splits or layout.ep > 1 else None


def load_weights(model: nn.Module, source: str | Path) -> None:
    """Copy the trained weights of a `fit` run, or of one of its checkpoints, into a module."""
    checkpoint = find_checkpoint(Path(source))
    weights = checkpoint.read("engine", "weights")
    require("model" in weights, f"{source} is a language task's. Use treadle.export, or pass it as a task's model.")
    saved, parameters = weights["model"], dict(model.named_parameters())
    unknown = sorted(saved.keys() - parameters.keys() - buffer_names(model))
    require(not unknown, f"{source} does not fit this model, which has no {', '.join(unknown[:3])}.")
    model.load_state_dict({key: saved[key] for key in saved.keys() & parameters.keys()}, strict=False)
    load_buffers(model, saved_buffers(model) | saved, next(model.parameters()).device)
    load_extra_state(model, extra_state(model) | checkpoint.read("engine", "extra", "model"))
    if missing := [key for key, weight in parameters.items() if weight.requires_grad and key not in saved]:
        logger.warning("%s has no %s, and %d weights stay as they were.", source, missing[0], len(missing))


def _identity(module: nn.Module) -> dict[str, str]:
    layout = [(name, tuple(weight.shape), weight.requires_grad) for name, weight in module.named_parameters()]
    # A checkpoint leaves these out, so they must come back the same.
    frozen = {name: weight for name, weight in module.named_parameters() if not weight.requires_grad}
    return {"the model's layout": digest_of({}, str(layout)), "the model's frozen part": digest_of(frozen)}
