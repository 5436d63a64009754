"""Recording the experts that each token goes to, and sending it to the same ones again (routing replay, 2510.11370).

Routers differ in all but one thing: they choose by a top-k over the experts. That call is watched, or replaced by a
look-up of the given experts' scores, so the router's own weighting and its gradient stay as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle.model.backbone import Model, layers_of, stock_hidden_states
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees
from treadle.model.forward.half import is_expert_stack
from treadle.model.probing.tiny_model import tiny_model
from treadle.model.running import Routing, current_routing, routed
from treadle.model.shape import shape_of

PATH = "routing replay"


def watch_routers(model: Model) -> int:
    """Make the model's mixtures of experts follow the `Routing` of a pass. Returns how many there are."""
    blocks = {
        block: stack
        for block in layers_of(model).modules()
        for stack in getattr(block, "experts", nn.Identity()).modules()
        if is_expert_stack(stack)
    }
    for number, (block, stack) in enumerate(blocks.items()):
        if getattr(block.forward, "func", None) is not _mixture:
            sizes: Any = stack.num_experts, shape_of(model.config).experts_per_token
            block.forward = partial(_mixture, block.forward, number, sizes)
    return len(blocks)


def obstacle(model: Model) -> str | None:
    """Why a model's routing cannot be replayed, as a tiny model of its architecture shows. It needs no weights."""
    small, tokens = tiny_model(model), {"input_ids": torch.arange(1, 9)[None]}
    if not (count := watch_routers(small)):
        return "the model has no experts that transformers keeps in stacks"

    def run(given: Tensor | None) -> tuple[Tensor, Routing]:
        with torch.no_grad(), routed(routing := Routing(given)):
            return stock_hidden_states(small, tokens)[0], routing

    expected, routing = run(None)
    if len(routing.chosen) != count:
        return "its routers do not choose by a top-k over all the experts"
    reference = Results([expected])
    follows_its_own = agrees(reference, Results([run(routing.table())[0]]), FLOAT32_OPERATION)
    ignores_another = agrees(reference, Results([run(0 * routing.table())[0]]), FLOAT32_OPERATION)
    return None if follows_its_own and not ignores_another else "its routers do not follow a given choice"


def _mixture(forward: Callable[..., Any], number: int, sizes: tuple[int, int], *args: Any, **kwargs: Any) -> Any:
    if (routing := current_routing()) is None:
        return forward(*args, **kwargs)
    with _TopK(routing, number, sizes):
        return forward(*args, **kwargs)


class _TopK(TorchFunctionMode):
    def __init__(self, routing: Routing, number: int, sizes: tuple[int, int]) -> None:
        self._routing, self._number, self._sizes = routing, number, sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or (args[0].shape[-1], result[1].shape[-1]) != self._sizes:
            return result
        if self._routing.given is None:
            self._routing.chosen[self._number] = result[1].flatten(0, -2)
            return result
        given = self._routing.given[:, self._number].view_as(result[1])
        chosen = torch.where(given < 0, result[1], given)
        return type(result)((args[0].gather(-1, chosen), chosen))
