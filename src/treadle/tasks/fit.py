"""The same loop for any `nn.Module`, data set and loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model
from torch import nn
from torch.utils.data import default_collate

from treadle.engine.engine import DEFAULT_LR, Engine
from treadle.engine.hardware import choose_device
from treadle.engine.layout import Layout, choose_layout, given_ranks
from treadle.engine.mesh import Mesh
from treadle.engine.mesh_engine import MeshEngine
from treadle.engine.patterns import freeze
from treadle.engine.randomness import seeded
from treadle.engine.schedule import Schedule, accumulate
from treadle.engine.spread import spread
from treadle.errors import require
from treadle.loop.callback import Callback
from treadle.model.export import publish
from treadle.seeds import derive_seed
from treadle.tasks.datasets import Batches, Data, digest_of
from treadle.tasks.options import Fit
from treadle.tasks.run import Parts, Result, open_run
from treadle.tasks.starting import find_checkpoint
from treadle.tasks.steps import ForwardStep, Steps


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
    require(valid is not None or not options.save.best, "--save.best needs validation data.")
    device = choose_device(options.device)
    layout = choose_layout(options.parallel, device, _obstacle).replicated()
    launched = layout.size > 1 and not given_ranks()

    def build() -> nn.Module:
        with seeded(derive_seed(options.seed, "weights"), torch.device("cpu")):
            module = model if isinstance(model, nn.Module) else model()
        require(isinstance(module, nn.Module), f"The model is a {type(module).__name__}, and not an nn.Module.")
        freeze([module], options.optim.freeze)
        return module

    def loaded(module: nn.Module) -> None:
        if after_load:
            with seeded(derive_seed(options.seed, "after_load"), device):
                after_load(module)

    def train(mesh: Mesh) -> Result:
        with open_run(options, mesh) as run:
            with run.timers("setup/data"):
                examples = Data(data, options.seed)
                source = Batches(examples, options.batch_size, options.seed, mesh.ranks, shuffle=options.shuffle)
                run.check({"the training data": examples.identity(), "shuffle": str(options.shuffle)})
            with run.timers("setup/model"):
                module = build()
                run.check(mesh.ranks.decide(lambda: _identity(module)))
            optim = run.schedule(source.steps_in, DEFAULT_LR)
            asked, size = run.pinned.get("micro_batch_size", (None, None))
            if options.micro_batch_size != asked or size is None:
                asked, size = options.micro_batch_size, options.micro_batch_size or options.batch_size
            steps = Steps(forward_step, eval_step, reduce_metrics, collate, count, size, run.stop_request.check)
            steps.engine = engine = (partial(MeshEngine, mesh=mesh) if layout.size > 1 else Engine)(
                module,
                torch.compile(steps.forward) if options.compile else steps.forward,
                split=steps.split,
                optim=optim,
                schedule=schedule,
                device=options.device,
                precision=options.precision,
            )
            require(engine.optimizers, "The model has no parameter that requires a gradient.")
            if run.nothing_to_do("model") and run.folder.checkpoint:
                load_weights(module, run.folder.checkpoint.path)
                loaded(module)
            else:
                parts = Parts(
                    engine,
                    source,
                    valid=steps.evaluators(valid, options),
                    test=steps.evaluators(test, options),
                    export=lambda run: publish(run / "model", lambda to: save_model(module, f"{to}/model.safetensors")),
                    shrink=steps.shrink,
                    pinned=lambda: {"micro_batch_size": [asked, steps.size]},
                    begin=lambda folder: loaded(module),
                )
                run.train(replace(options, optim=optim), parts, callbacks, {})
            return replace(run.result(), model=None if launched else module)

    result = spread(layout, device, options.parallel.timeout, train)
    if launched:
        result = replace(result, model=build().to(device))
        if result.step:
            load_weights(result.model, result.folder)
        loaded(result.model)
    return result


def _obstacle(layout: Layout) -> str | None:
    return "a model of your own can only be replicated" if layout.replicated().splits else None


def load_weights(model: nn.Module, source: str | Path) -> None:
    """Copy the trained weights of a `fit` run's newest checkpoint, or of one checkpoint, into a module."""
    weights = find_checkpoint(Path(source)).read("engine", "weights")
    require("model" in weights, f"{source} is a language task's. Use treadle.export, or pass it as a task's model.")
    unknown = model.load_state_dict(weights["model"], strict=False).unexpected_keys
    require(not unknown, f"{source} does not fit this model, which has no {', '.join(unknown[:3])}.")


def _identity(module: nn.Module) -> dict[str, str]:
    layout = [(name, tuple(weight.shape), weight.requires_grad) for name, weight in module.named_parameters()]
    # A checkpoint leaves these out, so they must come back the same.
    frozen = {name: weight for name, weight in module.named_parameters() if not weight.requires_grad}
    return {"the model's layout": digest_of({}, str(layout)), "the model's frozen part": digest_of(frozen)}
