"""What a model's layers ask for on one token. It is measured, because configs do not say so in any one way."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from treadle.model.attention.interface import AttentionCall
from treadle.model.backbone import Model, hidden_states
from treadle.model.recurrent.interface import RecurrentCall


@dataclass
class Survey:
    """By the operations' numbers. It stands in for them in the pass that fills it."""

    attention: dict[int, AttentionCall] = field(default_factory=dict)
    states: dict[int, Tensor] = field(default_factory=dict)

    def __call__(self, call: AttentionCall) -> Tensor:
        self.attention[call.layer] = call
        return call.value.new_zeros(1, 1, call.query.shape[1], call.value.shape[-1])

    def recur(self, call: RecurrentCall) -> Tensor:
        output, self.states[call.layer] = call.scan([each[None] for each in call.inputs], None)
        return output[0]

    @property
    def token_bytes(self) -> int:
        """The keys and values of one token."""
        return sum(call.key.nbytes + call.value.nbytes for call in self.attention.values())

    @property
    def state_bytes(self) -> int:
        """The recurrent states of one sample."""
        return sum(state.nbytes for state in self.states.values())


@torch.no_grad()
def survey(model: Model) -> Survey:
    found, zero = Survey(), torch.zeros(1, dtype=torch.long, device=model.device)
    hidden_states(model, zero, zero, found)
    return found
