"""A model with random weights, none of which is in memory until it is asked for.

The stock initialisation runs once, a module at a time, and its matrices are thrown away. Each is drawn again from the
random state that it had then. So a seed gives the same weights as it does to a model that is built whole.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from treadle import fallbacks
from treadle.internals.torch import parameter_slots, shallow_copy
from treadle.internals.transformers import around_initialization, initialize, is_initialized
from treadle.model.backbone import Model
from treadle.model.loading.deferred import defer


def deferred_random(build: Callable[[], Model]) -> Model:
    start = torch.get_rng_state()

    def drop(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        """The module's constructor has drawn values, which the initialisation will replace."""
        for weight in _matrices(module).values() if module else ():
            if "read" not in vars(weight):
                weight.data = weight.new_empty(()).expand(weight.shape)

    def initialise(model: Model, module: nn.Module, stock: Callable[[], None]) -> None:
        matrices, state = _matrices(module), torch.get_rng_state()
        if is_initialized(module) or not matrices:
            return stock()
        for weight in matrices.values():
            weight.data = weight.new_full(weight.shape, torch.nan)
        outlines = {
            name: None if weight is None else weight.detach().to("meta")
            for name, weight in parameter_slots(module).items()
        }
        before = shallow_copy(module, parameters=outlines)
        stock()
        for name, weight in matrices.items():
            if not weight.isnan().any():
                defer(weight, partial(_drawn_again, model, before, name, state))

    try:
        with register_module_module_registration_hook(drop), around_initialization(initialise):
            model = build()
        if all("read" in vars(weight) for weight in model.parameters() if weight.ndim > 1):
            return model
    except RuntimeError:  # it writes to a matrix from another module than its own
        pass
    fallbacks.fell_back("Drawing weights a layer at a time", "the model does not initialise each module by itself")
    torch.set_rng_state(start)
    return build()


def _matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters(recurse=False) if weight.ndim > 1}


def _drawn_again(model: Model, outline: nn.Module, name: str, state: Tensor) -> Tensor:
    empty = {
        key: None if like is None else nn.Parameter(torch.empty_like(like, device="cpu"))
        for key, like in parameter_slots(outline).items()
    }
    module = shallow_copy(outline, parameters=empty)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.set_rng_state(state)
        initialize(model, module)
    return module.get_parameter(name).data
