"""A teacher's logits, a few rows at a time, from the hidden states that a pass of its own has left in the batch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.engine.hardware import full_precision
from treadle.errors import require
from treadle.model.backbone import Model, logits, stock_hidden_states
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees
from treadle.model.cpu.matmul import linear
from treadle.model.probing.tiny_model import VOCABULARY, tiny_model
from treadle.model.shape import shape_of

TEACHER = "teacher"  # the model's name in the engine, and the column of its hidden states


@dataclass
class TeacherHead:
    """The teacher's output head, which every rank holds whole, however the teacher itself is sharded."""

    weight: Tensor
    bias: Tensor | None
    cap: float | None

    @classmethod
    def of(cls, model: Model) -> "TeacherHead":
        """Take it before the model is placed on its devices."""
        small, tokens = tiny_model(model), torch.arange(VOCABULARY)[None, :8]
        with torch.no_grad(), full_precision():
            hidden, _ = stock_hidden_states(small, {"input_ids": tokens})
            ours, stock = logits(small, hidden), small(tokens).logits[0]
        require(
            agrees(Results([stock]), Results([ours]), FLOAT32_OPERATION),
            f"{type(model).__name__} cannot be a teacher: it changes its logits in a way that treadle does not know.",
        )
        head = model.get_output_embeddings()
        return cls(
            head.weight.detach(), None if head.bias is None else head.bias.detach(), shape_of(model.config).logit_cap
        )

    def __call__(self, hidden: Tensor) -> Tensor:
        """Float32 logits, by a matmul in the type of `hidden`."""
        if (self.weight.device, self.weight.dtype) != (hidden.device, hidden.dtype):
            self.weight, self.bias = self.weight.to(hidden), None if self.bias is None else self.bias.to(hidden)
        scores = linear(hidden, self.weight, self.bias).float()
        return self.cap * torch.tanh(scores / self.cap) if self.cap else scores
