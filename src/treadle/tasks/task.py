"""Defines `Task`, the class that every language task extends with its kind of data, its models and its loss."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from treadle.checkpoint.restore import find_pinned_source
from treadle.choices import as_list
from treadle.data.images.reader import images_of
from treadle.data.loader.feed import Feed
from treadle.data.loader.prefetch import PrefetchingFeed
from treadle.data.sample import Example
from treadle.data.tokenized.preprocessing import Kind
from treadle.errors import require
from treadle.loop.callback import Callback
from treadle.loop.state import Batch, Source
from treadle.model.backbone import POLICY
from treadle.model.forward.micro_batcher import ObjectiveBatch
from treadle.model.images.processor import give_images
from treadle.model.labels import Labels
from treadle.model.loading.source import ModelSource
from treadle.model.objective import Objective, TokenBatch
from treadle.model.shape import shape_of
from treadle.model.user_objective import UserObjective
from treadle.tasks.context import Context
from treadle.tasks.models import REFERENCE, LoadedModels, ModelBuilder, ModelRole
from treadle.tasks.options import LanguageOptions

Options = TypeVar("Options", bound=LanguageOptions, covariant=True)


@dataclass(frozen=True)
class Measured:
    """The result of an evaluation on one data set: its metrics, and a row for each reply that it generated."""

    metrics: dict[str, float]
    replies: Sequence[dict[str, Any]] = ()


Evaluator = Callable[[Sequence[Example]], Measured]


@dataclass(frozen=True)
class Training:
    """What a task gives to the training loop: its batches, its evaluation, and any callbacks of its own."""

    source: Source
    evaluate: Evaluator
    callbacks: Mapping[str, Callback] = field(default_factory=dict)
    check_result: Callable[[], None] = lambda: None  # This raises an error at the end if the run must not export.


class Task(Generic[Options]):
    """Trains one model on the examples in its data. A subclass gives the loss, and overrides whatever else differs.

    The constructor runs before any weights are loaded, so it should refuse every bad setting that it can detect.
    A run then calls `identity`, `steps_in`, `models` and `training`, in that order, and `batch` for every step.
    """

    data_kind: ClassVar[Kind]
    default_lr: ClassVar[float]  # This is the rate for full fine-tuning. The run raises it for LoRA.
    scalar_head: ClassVar[bool] = False  # If true, the model gives one number for each token in place of logits.
    labels: Labels | None = None  # With these, the scalar head is a classifier's, and gives a logit for each.
    eval_metrics: tuple[str, ...] = ("loss",)  # `--save.best` may name any of these.
    columns: ClassVar[tuple[str, ...]] = ()  # The loss reads these columns of the data.
    exact_length = True  # If false, `steps_in` returns only an estimate.
    trains = True  # If false, the run only collects rollouts, and exports no model.
    has_reward_model = False
    dropout = False  # If true, the policy trains with its config's dropout, unless the task has a reference model.

    def __init__(self, options: Options, context: Context) -> None:
        self.options = options
        self.context = context
        # An evaluation that generates text needs the whole model, which no rank holds when the model is split.
        evaluation_generates = bool(options.eval.replies or options.eval.reward or options.eval.benchmarks)
        self.needs_weightless_copy = evaluation_generates and context.mesh.layout.splits
        self.objective: Objective
        if options.objective is None:
            self.objective = self.default_objective()
        else:
            self.objective = UserObjective(options.objective, earlier_rules=context.corpus.config.earlier_rules)
        self.has_reference: bool = getattr(self.objective, "reference", False)
        self._reference_source: ModelSource | None = None  # None stands for the starting model.
        self._reference_flag = ""
        if context.corpus.has_mixed_validation:
            by_kind = [f"{kind}/{metric}" for kind in ("documents", "chats") for metric in self.eval_metrics]
            self.eval_metrics = (*self.eval_metrics, *by_kind)
        if self.scalar_head:
            reads_logits = getattr(self.objective, "from_logits", None)
            require(
                not self.has_reference and not reads_logits,
                "The objective asks for logits or for a reference model, but a reward model has neither.",
            )

    @classmethod
    def kind_of_data(cls, options: LanguageOptions) -> Kind:
        """Return how the rows of the data are read: as plain text, chats, pairs or prompts."""
        return cls.data_kind

    @classmethod
    def columns_of(cls, options: LanguageOptions) -> list[str]:
        """Return the names of the data's columns that the task's loss, or the user's objective, reads."""
        objective_columns = as_list(getattr(options.objective, "columns", []))
        if objective_columns:
            require(
                cls.kind_of_data(options) in ("chat", "pair"),
                "The objective asks for columns, but a window of text or a rollout has none. In RL, the reward "
                "functions get the columns.",
            )
        return list(dict.fromkeys([*cls.columns, *objective_columns]))

    def default_objective(self) -> Objective:
        """Return the task's own loss, which is used unless the user passes an objective."""
        raise NotImplementedError

    def default_rate(self, source: ModelSource) -> float:
        """Return the learning rate for full fine-tuning of this model. In most tasks it is the same for every model."""
        return self.default_lr

    def use_reference(self, flag: str = "", name: str | None = None) -> None:
        """Add a reference model's log-probs to every batch. A subclass calls this from its constructor.

        `name` is the value of `flag`, such as `--dpo.reference`. Without a name, the reference is the starting model.
        """
        self._reference_source = self.other_model(flag, name)
        self._reference_flag = flag
        self.has_reference = True

    def other_model(self, flag: str, name: str | None, *, check_tokenizer: bool = True) -> ModelSource | None:
        """Find a further model, such as a teacher, whose `name` is the value of `flag`. Return None if it has no name.

        The model will read the policy's tokens and images, so it is refused if it encodes them differently. A
        caller that compares the two tokenizers itself turns `check_tokenizer` off.
        """
        if not name:
            return None
        policy_images = images_of(self.context.tokenizer)
        source = find_pinned_source(name, self.context.commits, towers=bool(policy_images))
        source.require_decoder(f"{flag} {source.name}")
        if not isinstance(name, str | PathLike):
            # A model in memory has no tokenizer of its own, so it is taken to read the policy's.
            size = shape_of(source.config).vocabulary
            require(
                size >= len(self.context.tokenizer),
                f"{flag} is a model with {size} tokens, fewer than the policy's tokenizer has.",
            )
            require(
                not policy_images,
                f"{flag} is a model in memory, which has no image processor. Pass its name or folder.",
            )
            return source
        tokenizer = source.tokenizer()
        if check_tokenizer:
            require(
                tokenizer.get_vocab() == self.context.tokenizer.get_vocab(),
                f"{flag} {name} has another tokenizer than the policy, whose tokens it must read.",
            )
        if policy_images:
            images = give_images(tokenizer, source.config, source.processor, changes=self.options.data.image_kwargs)
            require(
                images and images.settings == policy_images.settings,
                f"{flag} {name} does not take the policy's images.",
            )
        return source

    def identity(self) -> dict[str, str]:
        """Describe the data, the objective and the reference model. A resume is refused if any of them has changed."""
        identity = self.context.corpus.identity | self._objective_identity()
        if self._reference_flag:
            reference = self._reference_source
            identity[self._reference_flag] = reference.identity() if reference else "the start"
        return identity

    def _objective_identity(self) -> dict[str, str]:
        objective = self.options.objective
        if objective is None:
            return {"the objective": "the task's own"}
        return {"the objective": f"the user's {type(objective).__name__}"}

    def steps_in(self, epochs: int) -> int | None:
        """Return the number of steps in that many epochs, or None if the length of the data is not known."""
        feed = self.context.corpus.feed(self.options.batch_size)
        return feed.steps_in(epochs)

    def models(self, builder: ModelBuilder) -> dict[str, ModelRole]:
        """Build the task's models, and return them by name. The policy comes first."""
        roles = {POLICY: ModelRole(builder.start, dropout=self.dropout and not self.has_reference)}
        if not self.has_reference:
            return roles
        source = self._reference_source
        reference = builder.frozen(source) if source else builder.reference()
        if reference is not None:
            roles[REFERENCE] = ModelRole(reference)
        return roles

    def longest_sample(self) -> int:
        """Return the tokens in the longest sample. A micro-batch must hold that many unless samples can be chunked."""
        return self.context.corpus.longest

    def training(self, models: LoadedModels) -> Training:
        """Return the source of the task's batches, and its evaluator."""
        context = self.context
        feed = context.corpus.feed(self.options.batch_size)
        reader: Feed | PrefetchingFeed = feed
        if context.device.type != "cpu":  # On a CPU, a thread that prefetches would only take its time from the step.
            reader = context.resources.enter_context(closing(PrefetchingFeed(feed)))
        source = _ExampleSource(reader, make_batch=partial(self._step_batch, models), objective=self.objective)
        return Training(source=source, evaluate=self.evaluator(models))

    def evaluator(self, models: LoadedModels) -> Evaluator:
        """Return the function that measures the model on one validation or test set."""
        return partial(self._evaluate_by_kind, models)

    def batch(self, models: LoadedModels, examples: Sequence[Example]) -> TokenBatch:
        """Return the examples as the objective gets them: with the data's columns and the reference's log-probs."""
        columns = self._data_columns(examples)
        if self.has_reference:
            columns[REFERENCE] = models.read(REFERENCE, examples)
            models.offload.for_training()
        return replace(TokenBatch.of(examples), columns=columns)

    def _data_columns(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Return each column of the data that the loss reads, with a row's value repeated for each scored token."""
        token_counts = torch.tensor([_scored_token_count(example) for example in examples], dtype=torch.long)
        columns = {}
        for name in self.context.corpus.config.columns:
            values = torch.tensor([example.columns[name] for example in examples])
            columns[name] = values.repeat_interleave(token_counts)
        return columns

    def shared_columns(self, models: LoadedModels, examples: Sequence[Example]) -> dict[str, float]:
        """Return the columns that have one value for a whole step or a whole evaluation, such as KTO's KL estimate."""
        return {}

    def _step_batch(self, models: LoadedModels, examples: Sequence[Example]) -> TokenBatch:
        shared = self.shared_columns(models, examples)
        return _with_constant_columns(self.batch(models, examples), shared)

    def _evaluate_by_kind(self, models: LoadedModels, examples: Sequence[Example]) -> Measured:
        """Evaluate a set. If it has both documents and chats, also report each kind apart, as in `chats/loss`."""
        documents = [example for example in examples if example.is_document]
        chats = [example for example in examples if not example.is_document]
        if not documents or not chats:
            return self._evaluate(models, examples)
        token_count = sum(map(_scored_token_count, examples))
        whole: dict[str, float] = {}
        by_kind = {}
        for kind, part in (("documents", documents), ("chats", chats)):
            share = sum(map(_scored_token_count, part)) / token_count
            for name, value in self._evaluate(models, part).metrics.items():
                by_kind[f"{kind}/{name}"] = value
                whole[name] = whole.get(name, 0.0) + share * value
        whole["examples"] = len(examples)
        if self.options.objective is not None:  # Unlike a task's own loss, the user's may not be a mean over tokens.
            whole = self._evaluate(models, examples).metrics
        return Measured(whole | by_kind)

    def _evaluate(self, models: LoadedModels, examples: Sequence[Example]) -> Measured:
        """Return the objective's loss and metrics over all the examples, without gradients."""
        batch_size = self.options.batch_size
        token_count = TokenBatch.of(examples).token_count
        shared = self.shared_columns(models, examples)
        metrics: dict[str, float] = {"examples": len(examples)}
        for start in range(0, len(examples), batch_size):
            self.context.mesh.ranks.run_on_all(self.context.check_stop)
            batch = self.batch(models, examples[start : start + batch_size])
            batch = _with_constant_columns(batch, shared)
            # Every batch is divided by the counts of the whole set, so the batch size cannot change the result.
            batch = replace(batch, token_count=token_count, example_count=len(examples))
            data = ObjectiveBatch(batch, {POLICY: self.objective}, counted=False)
            totals = models.engine.run(data, forward_only=True)
            for name, value in {"loss": totals.loss, **totals.metrics}.items():
                metrics[name] = metrics.get(name, 0.0) + value
        return Measured(metrics)


def _scored_token_count(example: Example) -> int:
    return sum(int(sample.scored.sum()) for sample in example.samples)


def _with_constant_columns(batch: TokenBatch, constants: Mapping[str, float]) -> TokenBatch:
    """Return the batch with one more column for each constant, in which every scored token has that value."""
    columns = dict(batch.columns)
    for name, value in constants.items():
        columns[name] = torch.full((batch.token_count,), value)
    return replace(batch, columns=columns)


class _ExampleSource:
    """Gives the loop its batches, for a task that trains on the data's examples and not on rollouts."""

    def __init__(
        self,
        feed: Feed | PrefetchingFeed,
        *,
        make_batch: Callable[[Sequence[Example]], TokenBatch],
        objective: Objective,
    ) -> None:
        self._feed = feed
        self._make_batch = make_batch
        self._objective = objective

    def next(self) -> Batch:
        examples = [example for example in self._feed.next() if example.samples]
        data = ObjectiveBatch(self._make_batch(examples), {POLICY: self._objective})
        tokens = 0
        for example in examples:
            tokens += sum(len(sample.tokens) for sample in example.samples)
        return Batch(data=data, ids=[example.id for example in examples], epochs=self._feed.epochs, tokens=tokens)

    def state_dict(self) -> dict[str, Any]:
        return self._feed.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._feed.load_state_dict(state)
