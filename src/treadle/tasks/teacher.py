"""Defines `Teacher`, the frozen model that distillation and `--grpo.teacher` train the policy towards."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from treadle.data.sample import Example, Sample
from treadle.errors import InputError
from treadle.model.head.teacher import TEACHER
from treadle.model.shape import shape_of
from treadle.tasks.models import LoadedModels, ModelBuilder, ModelRole
from treadle.tasks.options import LanguageOptions
from treadle.tasks.task import Task


class Teacher:
    """Finds, builds and runs a task's teacher. `name` is the value of `flag`, such as `--distill.teacher`."""

    def __init__(self, task: Task[LanguageOptions], flag: str, name: str | None) -> None:
        source = task.other_model(flag, name)
        if source is None or source.scalar:
            raise InputError(f"{flag} takes a language model with the policy's tokenizer.")
        self._source = source
        self._flag = flag

    def identity(self) -> dict[str, str]:
        """Describe the teacher's weights, so that a resume with another teacher is refused."""
        return {self._flag: self._source.identity()}

    def role(self, builder: ModelBuilder, temperature: float | None = None) -> dict[str, ModelRole]:
        """Build the teacher, and return it as an entry to add to the result of `Task.models`."""
        return {TEACHER: ModelRole(builder.frozen(self._source), temperature=temperature)}

    def read(self, models: LoadedModels, examples: Sequence[Example], *, hidden: bool = False) -> Tensor:
        """Return the teacher's log-prob of each scored token, or with `hidden` its last hidden state there."""
        vocabulary_size = shape_of(self._source.config).vocabulary
        readable = []
        for example in examples:
            samples = tuple(_within_vocabulary(sample, vocabulary_size) for sample in example.samples)
            readable.append(replace(example, samples=samples))
        return models.read(TEACHER, readable, hidden=hidden)


def _within_vocabulary(sample: Sample, vocabulary_size: int) -> Sample:
    """Return the sample with 0 in place of each id that the teacher lacks.

    The policy's vocabulary may be padded further than the teacher's, and the policy may have sampled a padding id.
    """
    tokens = np.where(sample.tokens < vocabulary_size, sample.tokens, 0)
    return Sample(tokens=tokens, scored=sample.scored)
