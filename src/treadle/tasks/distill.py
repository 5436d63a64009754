"""Distillation by the exact divergence over the vocabulary, on the data or on the student's samples (2306.13649)."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from treadle.data.options import DataOptions
from treadle.data.readers.files import DataFile, format_of
from treadle.data.readers.sources import find_shards, weighted_sources
from treadle.data.sample import Example
from treadle.data.tokenized.preprocessing import Kind
from treadle.model.backbone import POLICY
from treadle.model.head.teacher import TEACHER, TeacherHead
from treadle.model.objective import Objective, Scores, TokenBatch, Unit
from treadle.rollout.experience import ExperienceBatch
from treadle.rollout.metrics import without_rewards
from treadle.rollout.rollout import Group, rollouts_in
from treadle.tasks.context import Context
from treadle.tasks.models import LoadedModels, ModelBuilder, ModelRole
from treadle.tasks.options import LanguageOptions
from treadle.tasks.registry import Distill
from treadle.tasks.rl.task import ReinforcementTask
from treadle.tasks.task import Task
from treadle.tasks.teacher import Teacher

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Divergence:
    """Computes the mean, over scored tokens, of a divergence between the teacher's distribution and the student's."""

    kind: str  # "forward" is KL(teacher, student), "reverse" is KL(student, teacher), and "jsd" is Jensen-Shannon.
    temperature: float
    unshared_tokens: tuple[int, ...] = ()  # Both distributions are normalised without these added tokens.
    unit: Unit = "token"
    weighted: ClassVar[bool] = True

    def from_logits(self, logits: Tensor, teacher: Tensor | None) -> Tensor:
        """Return the divergence for each row of the student's `logits` and the `teacher`'s."""
        assert teacher is not None
        vocabulary_size = min(logits.shape[1], teacher.shape[1])  # The columns beyond this are only padding.
        student_logprobs = self._logprobs(logits[:, :vocabulary_size])
        teacher_logprobs = self._logprobs(teacher[:, :vocabulary_size])
        if self.kind == "forward":
            return _kl(teacher_logprobs, student_logprobs)
        if self.kind == "reverse":
            return _kl(student_logprobs, teacher_logprobs)
        mixture = torch.logaddexp(student_logprobs, teacher_logprobs) - math.log(2)
        return (_kl(teacher_logprobs, mixture) + _kl(student_logprobs, mixture)) / 2

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        divergences = scores.from_logits
        assert divergences is not None
        cross_entropy = -batch.weighted(scores.values.detach(), scores).sum() / batch.token_count
        return batch.weighted(divergences, scores).sum() / batch.token_count, {"cross_entropy": cross_entropy}

    def _logprobs(self, logits: Tensor) -> Tensor:
        """Return the log-probs of the tokens that both models have, at the temperature."""
        if self.unshared_tokens:
            shared = np.setdiff1d(np.arange(logits.shape[1]), self.unshared_tokens, assume_unique=True)
            logits = logits.index_select(1, torch.from_numpy(shared).to(logits.device))
        logits = logits / self.temperature
        return logits - logits.logsumexp(-1, keepdim=True)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    """Return KL(first, second) for each row of two tables of log-probs."""
    return (first.exp() * (first - second)).sum(-1)


class DistillTask(Task[Distill]):
    """Distils a teacher into the policy on the replies in the data, or on the whole of a plain text."""

    data_kind: ClassVar[Kind] = "chat"
    default_lr = 5e-5
    eval_metrics: tuple[str, ...] = ("loss", "cross_entropy")

    def __init__(self, options: Distill, context: Context) -> None:
        super().__init__(options, context)
        if self._teacher.unshared_tokens:
            logger.info(
                "The student and the teacher differ in %d added tokens, which the divergence leaves out.",
                len(self._teacher.unshared_tokens),
            )

    @cached_property
    def _teacher(self) -> Teacher:
        """The teacher, which `Task`'s constructor already needs for the objective."""
        return Teacher(self, "--distill.teacher", self.options.distill.teacher)

    @classmethod
    def kind_of_data(cls, options: LanguageOptions) -> Kind:
        """Return "text" for plain text files, which are then cut into windows as in pretraining."""
        if cls.data_kind == "chat" and _is_plain_text(options.data):
            return "text"
        return cls.data_kind

    def default_objective(self) -> Objective:
        distill = self.options.distill
        kind = distill.divergence
        if kind is None:
            kind = "reverse" if distill.on_policy else "forward"
        return Divergence(kind=kind, temperature=distill.temperature, unshared_tokens=self._teacher.unshared_tokens)

    def identity(self) -> dict[str, str]:
        return super().identity() | self._teacher.identity()

    def models(self, builder: ModelBuilder) -> dict[str, ModelRole]:
        roles = super().models(builder) | self._teacher.role(builder)
        teacher_head = TeacherHead.of(roles[TEACHER].model)
        roles[POLICY] = replace(roles[POLICY], teacher=teacher_head)
        return roles

    def batch(self, models: LoadedModels, examples: Sequence[Example]) -> TokenBatch:
        """Return the batch with the teacher's last hidden states, from which its logits are made a few at a time."""
        if not self.options.distill.on_policy:  # The start of the run has seen only the first block of a stream.
            self._teacher.require_readable(examples)
        hidden_states = self._teacher.read(models, examples, hidden=True)
        batch = super().batch(models, examples)
        models.offload.for_training()
        return replace(batch, columns={**batch.columns, TEACHER: hidden_states})


class OnPolicyDistillTask(DistillTask, ReinforcementTask[Distill]):
    """Distils a teacher into the policy on replies that the policy samples itself."""

    data_kind = "prompt"
    default_lr = 2e-5
    eval_metrics = ("loss", "cross_entropy", "length", "truncated")
    uses_rewards = False

    def make_experience(
        self, models: LoadedModels, groups: Sequence[Group], *, strictly_on_policy: bool
    ) -> ExperienceBatch:
        rollouts = [rollout for rollout in rollouts_in(groups) if self.is_trainable(rollout)]
        batch = self.batch(models, self.masks(models).examples(rollouts))
        return ExperienceBatch(rollouts=rollouts, columns=dict(batch.columns))

    def evaluation_metrics(self, models: LoadedModels, groups: Sequence[Group]) -> dict[str, float]:
        """Return the distillation loss on the replies that the evaluation has sampled, and their own metrics."""
        measured = self._evaluate(models, self.masks(models).examples(rollouts_in(groups)))
        of_replies = super().evaluation_metrics(models, groups)
        if self.options.eval.reward is None:
            of_replies = without_rewards(of_replies)
        return measured.metrics | of_replies


def _is_plain_text(data: DataOptions) -> bool:
    """Return whether the training data, or without any the validation data, consists of plain text files."""
    given = data.train
    if given is None:
        given = data.valid
    shards = []
    for source, _ in weighted_sources(given):
        if isinstance(source, str | PathLike):
            # The earlier rules refuse no folder. `open_corpus` does that later, if the run is a new one.
            shards.extend(find_shards(source, "train", data, earlier_rules=True))
    if not shards:
        return False
    return all(isinstance(shard, DataFile) and format_of(shard.path) == "text" for shard in shards)
