"""Records the experts that each token goes to, and sends it to the same ones again (routing replay, arXiv 2510.11370).

Routers differ in all but one thing: they choose by a top-k over the experts. That call is watched, or replaced by a
look-up of the given experts' scores, so the router's own weighting and its gradient stay as they are.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from treadle.model.backbone import layers_of, stock_hidden_states
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees
from treadle.model.experts.grouped import is_expert_stack
from treadle.model.probing.tiny_model import tiny_model
from treadle.model.replacing import Change, Forward, change_forward
from treadle.model.running import Routing, current_routing, routed
from treadle.model.shape import shape_of

PATH = "routing replay"


@dataclass(frozen=True)
class _Mixture:
    """One mixture of experts. Its router's top-k is told from any other by these sizes."""

    number: int  # among the model's mixtures
    experts: int
    experts_per_token: int


def watch_routers(model: PreTrainedModel) -> int:
    """Make the model's mixtures of experts follow the `Routing` of each pass, and return how many there are."""
    experts_per_token = shape_of(model.config).experts_per_token
    count = 0
    for block in layers_of(model).modules():
        stack = _stack_in(block)
        if stack is not None:
            mixture = _Mixture(count, stack.num_experts, experts_per_token)
            change_forward(block, Change.ROUTING, partial(_run_mixture, mixture))
            count += 1
    return count


def why_not_replayable(model: PreTrainedModel) -> str | None:
    """Return why a model's routing cannot be replayed, as a tiny model of its architecture shows, or None if it can."""
    tiny = tiny_model(model)
    mixtures = watch_routers(tiny)
    if not mixtures:
        return "the model has no experts that transformers keeps in stacks"

    def run(routing: Routing) -> Results:
        with torch.no_grad(), routed(routing):
            hidden, _ = stock_hidden_states(tiny, {"input_ids": torch.arange(1, 9)[None]})
        return Results([hidden])

    recorded = Routing()
    expected = run(recorded)
    if len(recorded.chosen) != mixtures:
        return "its routers do not choose by a top-k over all the experts"
    own_choice = recorded.table()
    follows_own_choice = agrees(expected, run(Routing(own_choice)), FLOAT32_OPERATION)
    ignores_other_choice = agrees(expected, run(Routing(torch.zeros_like(own_choice))), FLOAT32_OPERATION)
    if ignores_other_choice or not follows_own_choice:
        return "its routers do not follow a given choice"
    return None


def _stack_in(block: nn.Module) -> Any:
    """Return the stack of experts that a block holds as `experts`, perhaps inside adapters, or None."""
    experts = getattr(block, "experts", None)
    if not isinstance(experts, nn.Module):
        return None
    return next(filter(is_expert_stack, experts.modules()), None)


def _run_mixture(mixture: _Mixture, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    routing = current_routing()
    if routing is None:
        return forward(*args, **kwargs)
    with _WatchingTopK(routing, mixture):
        return forward(*args, **kwargs)


class _WatchingTopK(TorchFunctionMode):
    """Records the result of a router's top-k in the `Routing`, or replaces it by the experts that are given there."""

    def __init__(self, routing: Routing, mixture: _Mixture) -> None:
        self._routing = routing
        self._mixture = mixture

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk):
            return result
        scores = args[0]
        own_choice = result[1]
        mixture = self._mixture
        if scores.shape[-1] != mixture.experts or own_choice.shape[-1] != mixture.experts_per_token:
            return result

        if self._routing.given is None:
            self._routing.chosen[mixture.number] = own_choice.flatten(0, -2)
            return result
        given = self._routing.given[:, mixture.number].view_as(own_choice)
        chosen = torch.where(given < 0, own_choice, given)
        return type(result)((scores.gather(-1, chosen), chosen))
