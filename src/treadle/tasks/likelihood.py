"""Pretraining and supervised fine-tuning: one loss on two kinds of data."""

from torch import Tensor

from treadle.model.objective import Scores, TokenBatch, Unit
from treadle.tasks.task import Task


class CrossEntropy:
    """The mean over all scored tokens of the step."""

    unit: Unit = "token"

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        return -scores.values.sum() / batch.token_count, {}


class PretrainTask(Task):
    kind, lr, objective = "text", 5e-5, CrossEntropy()


class SftTask(Task):
    kind, lr, objective = "chat", 5e-5, CrossEntropy()
