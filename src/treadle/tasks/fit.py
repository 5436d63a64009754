"""The same loop for any `nn.Module`, data set and loss."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.data import default_collate

from treadle.engine.engine import DEFAULT_LR, Engine
from treadle.engine.output import Output
from treadle.engine.patterns import freeze
from treadle.engine.randomness import seeded
from treadle.engine.schedule import Schedule, accumulate
from treadle.errors import require
from treadle.loop.callback import Callback
from treadle.loop.evaluation import Evaluators
from treadle.model.export import publish
from treadle.seeds import derive_seed
from treadle.tasks.datasets import Batches, Data, digest_of
from treadle.tasks.options import Fit
from treadle.tasks.run import Parts, Result, open_run
from treadle.tasks.starting import find_checkpoint

ForwardStep = Callable[[Any, Any], Output | Tensor | tuple[Tensor, Mapping[str, Any]]]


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
    with open_run(options) as run:
        with run.timers("setup/data"):
            examples = Data(data, options.seed)
            source = Batches(examples, options.batch_size, options.seed, shuffle=options.shuffle)
            run.check({"the training data": examples.identity(), "shuffle": str(options.shuffle)})
        with run.timers("setup/model"), seeded(derive_seed(options.seed, "weights"), torch.device("cpu")):
            module = model if isinstance(model, nn.Module) else model()
            require(isinstance(module, nn.Module), f"The model is a {type(module).__name__}, and not an nn.Module.")
            freeze([module], options.optim.freeze)
            run.check(_identity(module))
        optim = run.schedule(source.steps_in, DEFAULT_LR)
        asked, size = run.pinned.get("micro_batch_size", (None, None))
        if options.micro_batch_size != asked or size is None:
            asked, size = options.micro_batch_size, options.micro_batch_size or options.batch_size
        steps = _Steps(forward_step, eval_step, reduce_metrics, collate, count, size, run.stop_request.check)
        steps.engine = engine = Engine(
            module,
            torch.compile(steps.forward) if options.compile else steps.forward,
            split=steps.split,
            optim=optim,
            schedule=schedule,
            device=options.device,
            precision=options.precision,
        )
        require(engine.optimizers, "The model has no parameter that requires a gradient.")

        def loaded() -> None:
            if after_load:
                with seeded(derive_seed(options.seed, "after_load"), engine.device):
                    after_load(module)

        if run.nothing_to_do("model") and run.folder.checkpoint:
            load_weights(module, run.folder.checkpoint.path)
            loaded()
        else:
            parts = Parts(
                engine,
                source,
                valid=steps.evaluators(valid, options),
                test=steps.evaluators(test, options),
                export=lambda run: publish(run / "model", lambda to: save_model(module, str(to / "model.safetensors"))),
                shrink=steps.shrink,
                pinned=lambda: {"micro_batch_size": [asked, steps.size]},
                begin=lambda folder: loaded(),
            )
            run.train(replace(options, optim=optim), parts, callbacks, {})
        return replace(run.result(), model=module)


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


@dataclass(frozen=True)
class _HeldOut:
    examples: list[Any]


@dataclass
class _Steps:
    """The user's hooks, as the engine's split and forward step."""

    forward_step: ForwardStep
    eval_step: Callable[[Any, Any], Mapping[str, Any]] | None
    reduce_metrics: Callable[[dict[str, Any]], Mapping[str, float]] | None
    collate: Callable[[list[Any]], Any]
    count: Callable[[Any], float]
    size: int
    check_stop: Callable[[], None]

    def __post_init__(self) -> None:
        self.engine: Engine

    def split(self, batch: list[Any] | _HeldOut) -> list[tuple[Any, float, int]]:
        """Each micro-batch with its weight. Held-out weights are divided later, by the count of the whole set."""
        held_out = isinstance(batch, _HeldOut)
        examples = batch.examples if isinstance(batch, _HeldOut) else batch
        total = 1 if held_out else sum(map(self.count, examples))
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
        batch = tree_map(lambda leaf: leaf.to(self.engine.device) if hasattr(leaf, "to") else leaf, batch)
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

    def evaluators(self, sets: Any, options: Fit) -> Evaluators:
        named = sets if isinstance(sets, Mapping) else {} if sets is None else {"": sets}
        return {name: partial(self._evaluate, Data(each, options.seed), options) for name, each in named.items()}

    def _evaluate(self, data: Data, options: Fit) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        pieces = defaultdict(list)
        seen, weight, rest = 0, 0.0, islice(data, options.eval.max_examples)
        while examples := list(islice(rest, options.batch_size)):
            self.check_stop()
            totals = self.engine.run(_HeldOut(examples), forward_only=True)
            seen, weight = seen + len(examples), weight + sum(map(self.count, examples))
            for name, value in {"loss": totals.loss, **totals.metrics}.items():
                sums[name] += value
            for name, value in (pair for output in totals.outputs for pair in output.items()):
                pieces[name].append(value)
        if not self.eval_step:
            return {"examples": seen} | {name: total / weight for name, total in sums.items() if weight}
        gathered = {name: _joined(parts) for name, parts in pieces.items()}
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
