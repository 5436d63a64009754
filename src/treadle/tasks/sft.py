"""Supervised fine-tuning (SFT) and pretraining minimise the cross-entropy of a chat's replies, or of plain text."""

from typing import ClassVar

from torch import Tensor

from treadle.data.tokenized.preprocessing import Kind
from treadle.model.objective import Objective, Scores, TokenBatch, Unit
from treadle.tasks.options import LanguageOptions
from treadle.tasks.task import Task


class CrossEntropy:
    """Sums each scored token's negative log-prob times its loss weight, and divides by the step's scored tokens."""

    unit: Unit = "token"
    weighted = True

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        return -batch.weighted(scores.values, scores).sum() / batch.token_count, {}


class SftTask(Task[LanguageOptions]):
    """Trains on the assistant's replies in chats, and on every token of any documents among them."""

    data_kind: ClassVar[Kind] = "chat"
    default_lr = 5e-5
    dropout = True

    def default_objective(self) -> Objective:
        return CrossEntropy()


class PretrainTask(SftTask):
    """Trains on every token of plain text, which is cut into windows."""

    data_kind = "text"
