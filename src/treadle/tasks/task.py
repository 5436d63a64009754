"""`Task`, which every language task subclasses, with what it is given and what it hands to the loop."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from treadle.checkpoint.restore import find_source
from treadle.choices import as_list
from treadle.data.corpus import Corpus
from treadle.data.images.reader import images_of
from treadle.data.loader.feed import Feed
from treadle.data.loader.prefetch import Prefetching
from treadle.data.sample import Example
from treadle.data.tokenized.preprocessing import Kind
from treadle.distributed.mesh import Mesh
from treadle.engine.engine import Engine
from treadle.engine.offload import Offload
from treadle.engine.patterns import freeze
from treadle.errors import require
from treadle.loop.callback import Callback
from treadle.loop.state import Batch, Source, State
from treadle.model.backbone import POLICY, Model
from treadle.model.forward.micro_batcher import ObjectiveBatch, read_scores
from treadle.model.forward.teacher import TeacherHead
from treadle.model.images.processor import give_images
from treadle.model.loading.copies import copy_trained
from treadle.model.loading.lora import adapters_off
from treadle.model.loading.prepare import Storage, build_model
from treadle.model.loading.source import ModelSource
from treadle.model.objective import Objective, TokenBatch
from treadle.model.options import LoraOptions
from treadle.model.user_objective import UserObjective
from treadle.rollout.user_code import UserFiles
from treadle.tasks.options import LanguageOptions
from treadle.timers import Timers

Options = TypeVar("Options", bound=LanguageOptions, covariant=True)
REFERENCE = "reference"  # the frozen starting model's name in the engine, and the column of its log-probs


class Measured(NamedTuple):
    """The result of an evaluation on one data set."""

    metrics: dict[str, float]
    replies: Sequence[dict[str, Any]] = ()  # any that it generated, as rows of a file


Evaluator = Callable[[Sequence[Example]], Measured]


@dataclass(frozen=True)
class Context:
    """What a task is given before any weights are loaded. The defaults are those of an evaluation without a run."""

    tokenizer: Any
    corpus: Corpus
    device: torch.device
    mesh: Mesh
    resources: ExitStack  # closed when the run ends
    state: State = field(default_factory=State)
    timers: Timers = field(default_factory=Timers)
    check_stop: Callable[[], None] = lambda: None  # raises `Stopped` once a stop has been asked for
    folder: Path | None = None
    callbacks: Sequence[Callback] = ()  # the user's
    commits: dict[str, str] = field(default_factory=dict)  # of the other hub models, by name; a resume gets them again
    files: UserFiles = field(default_factory=UserFiles)
    basis: Callable[[], str] = str  # a checksum of all that decides the run's updates
    planning: bool = False  # for `treadle plan`, which asks for no reward and no server


class ModelBuilder:
    """Where a task gets its models. `start` is the one that `--model` names, with any LoRA adapters."""

    def __init__(self, task: "Task[LanguageOptions]", source: ModelSource, dtype: torch.dtype) -> None:
        self._task, self._source, self._dtype = task, source, dtype
        self._sharded = task.context.mesh.layout.splits
        self.start = self._build_start()

    def build(self, source: ModelSource, *, scalar: bool) -> Model:
        """Another model, which with `scalar` has a head that gives one number for each token."""
        options, lora = self._task.options, self._task.options.lora
        storage = Storage.of(source, self._dtype, frozen=bool(lora.rank), quantize=options.quantize)
        if options.optim.name == "adamw8bit" and self._dtype == torch.bfloat16 and not lora.rank:
            storage = Storage(half_trained=True)
        return build_model(source, lora, seed=options.seed, scalar=scalar, storage=storage, lazy=self._sharded)

    def frozen(self, source: ModelSource) -> Model:
        """Another language model, which is only read."""
        options = self._task.options
        storage = Storage.of(source, self._dtype, frozen=True, quantize=options.quantize)
        widened = self._dtype == torch.float32 and source.config.dtype == torch.bfloat16
        storage = replace(storage, narrow=widened and not self._sharded)
        return build_model(source, LoraOptions(), seed=options.seed, storage=storage, lazy=self._sharded, frozen=True)

    def reference(self) -> Model | None:
        """The starting model once more, to stay as it is. None where that is the policy with its adapters off."""
        options = self._task.options
        if self._sharded and options.lora.rank and not self._source.adapter_rank:
            return None
        apart = options.quantize and not options.lora.rank
        return self.frozen(self._source) if apart else self.copy().requires_grad_(False)

    def copy(self) -> Model:
        """Another starting model. Where it can, it shares the weights that do not train."""
        # Sharded models cannot share weights. Built again, its weights stay on the disk until they are placed.
        return self._build_start() if self._sharded else copy_trained(self.start)

    def _build_start(self) -> Model:
        model = self.build(self._source, scalar=self._task.scalar_head)
        freeze([model], self._task.options.optim.freeze)  # before any copy, so that copies share what is frozen
        require(any(weight.requires_grad for weight in model.parameters()), "--optim.freeze leaves nothing to train.")
        return model if self._task.trains else model.requires_grad_(False)


@dataclass(frozen=True)
class ModelRole:
    """One of a task's models, and how it runs. It trains where its weights require gradients."""

    model: Model
    dropout: bool = False  # off unless asked for: it would make a policy differ from its own reference
    temperature: float | None = None  # of RL's sampling, which the log-probs must match
    lr_factor: float = 1.0
    teacher: TeacherHead | None = None  # whose logits the objective gets beside this model's


@dataclass(frozen=True)
class LoadedModels:
    """A task's models, on their devices and in the engine that trains them."""

    engine: Engine
    offload: Offload
    weightless: Model | None  # a copy of the policy for a sampler to fill, where the task asked for one
    compiles: bool = True  # whether a sampler on CUDA compiles its layers

    def read(self, name: str, examples: Sequence[Example], *, hidden: bool = False) -> Tensor:
        """That model's log-probs, values or `hidden` states at each scored token, without gradients."""
        with self.engine.timers("proximal" if name == POLICY else name, whole=True):
            if name == REFERENCE and name not in self.engine.models:
                self.offload.borrow(POLICY)
                with adapters_off(self.engine.models[POLICY]):
                    return read_scores(self.engine, POLICY, examples)
            self.offload.borrow(name)
            return read_scores(self.engine, name, examples, hidden=hidden)


@dataclass(frozen=True)
class Training:
    """What a task hands to the loop."""

    source: Source
    evaluate: Evaluator
    callbacks: Mapping[str, Callback] = field(default_factory=dict)


class Task(Generic[Options]):
    """Trains one model on its examples as they are. A subclass gives the objective, and overrides what differs.

    A run calls the methods in the order in which they stand here. The constructor refuses what it can without weights.
    """

    data_kind: ClassVar[Kind]
    default_lr: ClassVar[float]  # without LoRA
    scalar_head: ClassVar[bool] = False  # whether the trained model gives one number for a token, and not logits
    eval_metrics: tuple[str, ...] = ("loss",)
    columns: ClassVar[tuple[str, ...]] = ()  # of the data, which its loss reads
    exact_length = True  # whether `steps_in` is exact
    trains = True
    has_reward_model = False
    dropout = False  # whether the policy's own is on, where it has no reference model to differ from

    def __init__(self, options: Options, context: Context) -> None:
        self.options, self.context = options, context
        self.needs_weightless_copy = (
            bool(options.eval.replies or options.eval.benchmarks) and context.mesh.layout.splits
        )
        self.objective = self.default_objective() if options.objective is None else UserObjective(options.objective)
        self.has_reference: bool = getattr(self.objective, "reference", False)
        self._reference: ModelSource | None = None
        self._reference_flag = ""
        require(
            not (self.scalar_head and (self.has_reference or getattr(self.objective, "from_logits", None))),
            "A reward model has no logits and no reference model, which the objective asks for.",
        )

    @classmethod
    def kind_of_data(cls, options: LanguageOptions) -> Kind:
        return cls.data_kind

    @classmethod
    def columns_of(cls, options: LanguageOptions) -> list[str]:
        """The data's columns that the loss reads."""
        own = as_list(getattr(options.objective, "columns", []))
        require(
            not own or cls.kind_of_data(options) in ("chat", "pair"),
            "The objective asks for columns, but a window of text or a rollout has none. In RL, rewards get them.",
        )
        return list(dict.fromkeys([*cls.columns, *own]))

    def use_reference(self, flag: str = "", name: str | None = None) -> None:
        """Give the batch a reference model's log-probs: of the one that the flag names, or of the starting model."""
        self.has_reference, self._reference, self._reference_flag = True, self.other_model(flag, name), flag

    def default_objective(self) -> Objective:
        raise NotImplementedError

    def other_model(self, flag: str, name: str | None) -> ModelSource | None:
        """The model that a flag names, if any. It will read the policy's tokens."""
        if not name:
            return None
        commits, base = self.context.commits, f"the base of {name}"
        images = images_of(self.context.tokenizer)
        source = find_source(name, revision=commits.get(name), base_revision=commits.get(base), towers=bool(images))
        found = {name: source.revision, base: source.base[1] if source.base else None}
        commits.update({key: commit for key, commit in found.items() if commit})
        require(
            (tokenizer := source.tokenizer()).get_vocab() == self.context.tokenizer.get_vocab(),
            f"{flag} {name} has another tokenizer than the policy, whose tokens it must read.",
        )
        if images:
            own = give_images(tokenizer, source.config, source.processor, changes=self.options.data.image_kwargs)
            require(own and own.settings == images.settings, f"{flag} {name} does not take the policy's images.")
        return source

    def identity(self) -> dict[str, str]:
        """What a resume may not change, beyond the flags that declare so themselves."""
        reference = self._reference.identity() if self._reference else "the start"
        flags = {self._reference_flag: reference} if self._reference_flag else {}
        return self.context.corpus.identity | self._objective_identity() | flags

    def _objective_identity(self) -> dict[str, str]:
        given = self.options.objective
        return {"the objective": "the task's own" if given is None else f"the user's {type(given).__name__}"}

    def steps_in(self, epochs: int) -> int | None:
        return self.context.corpus.feed(self.options.batch_size).steps_in(epochs)

    def models(self, builder: ModelBuilder) -> dict[str, ModelRole]:
        """The task's models by name, the policy first."""
        roles = {POLICY: ModelRole(builder.start, dropout=self.dropout and not self.has_reference)}
        if self.has_reference:
            reference = builder.frozen(self._reference) if self._reference else builder.reference()
            roles |= {} if reference is None else {REFERENCE: ModelRole(reference)}
        return roles

    def longest_sample(self) -> int:
        """In tokens. A micro-batch needs memory for that many where samples are not cut into chunks."""
        return self.context.corpus.longest

    def training(self, models: LoadedModels) -> Training:
        feed = self.context.corpus.feed(self.options.batch_size)
        on_cpu = self.context.device.type == "cpu"  # where reading ahead would only take its time from the step
        reader = feed if on_cpu else self.context.resources.enter_context(closing(Prefetching(feed)))
        return Training(
            _ExampleSource(reader, partial(self._whole_batch, models), self.objective), self.evaluator(models)
        )

    def evaluator(self, models: LoadedModels) -> Evaluator:
        return partial(self._evaluate, models)

    def batch(self, models: LoadedModels, examples: Sequence[Example]) -> TokenBatch:
        """The examples as the objective sees them, with any columns that it needs."""
        batch, columns = TokenBatch.of(examples), {}
        counts = torch.tensor([sum(int(each.scored.sum()) for each in example.samples) for example in examples]).long()
        for name in self.context.corpus.config.columns:
            columns[name] = torch.tensor([example.columns[name] for example in examples]).repeat_interleave(counts)
        if self.has_reference:
            columns[REFERENCE] = models.read(REFERENCE, examples)
            models.offload.train()
        return replace(batch, columns=columns)

    def shared_columns(self, models: LoadedModels, examples: Sequence[Example]) -> dict[str, float]:
        """Columns with one value for a whole step's examples, or for a whole evaluation's."""
        return {}

    def _whole_batch(
        self, models: LoadedModels, examples: Sequence[Example], shared: dict[str, float] | None = None
    ) -> TokenBatch:
        shared = self.shared_columns(models, examples) if shared is None else shared
        batch = self.batch(models, examples)
        constants = {name: torch.full((batch.token_count,), value) for name, value in shared.items()}
        return replace(batch, columns={**batch.columns, **constants})

    def _evaluate(self, models: LoadedModels, examples: Sequence[Example]) -> Measured:
        """Every batch is divided by the counts of the whole set, so the batch size cannot change the result."""
        tokens, size = TokenBatch.of(examples).token_count, self.options.batch_size
        metrics: dict[str, float] = {"examples": len(examples)}
        shared = self.shared_columns(models, examples)
        for start in range(0, len(examples), size):
            self.context.mesh.ranks.each(self.context.check_stop)
            some = examples[start : start + size]
            batch = replace(self._whole_batch(models, some, shared), token_count=tokens, example_count=len(examples))
            data = ObjectiveBatch(batch, {POLICY: self.objective}, counted=False)
            totals = models.engine.run(data, forward_only=True)
            for name, value in {"loss": totals.loss, **totals.metrics}.items():
                metrics[name] = metrics.get(name, 0.0) + value
        return Measured(metrics)


class _ExampleSource:
    """The loop's `Source` for a task that trains on its data's examples."""

    def __init__(
        self, feed: Feed | Prefetching, batch: Callable[[Sequence[Example]], TokenBatch], objective: Objective
    ) -> None:
        self._feed, self._batch, self._objective = feed, batch, objective
        self.state_dict, self.load_state_dict = feed.state_dict, feed.load_state_dict

    def next(self) -> Batch:
        examples = [example for example in self._feed.next() if example.samples]
        data = ObjectiveBatch(self._batch(examples), {POLICY: self._objective})
        tokens = sum(len(sample.tokens) for example in examples for sample in example.samples)
        return Batch(data, [example.id for example in examples], self._feed.epochs, tokens)
