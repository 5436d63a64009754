"""Builds a model with random weights, of which no matrix is in memory until it is asked for.

The stock initialisation runs once, a module at a time, and its matrices are thrown away. When a matrix is read, it is
generated again from the random state that it had then. So a seed gives the same weights as in a model built whole.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from treadle import fallbacks
from treadle.internals.torch import parameter_slots, shallow_copy
from treadle.internals.transformers import around_initialization, initialize, is_initialized
from treadle.model.loading.deferred import defer, drop_values, is_deferred


def deferred_random(build: Callable[[], PreTrainedModel]) -> PreTrainedModel:
    """Return the model that `build` makes, with deferred matrices if its family allows that, and otherwise whole."""
    random_state = torch.get_rng_state()
    # A RuntimeError means that the family writes to a matrix while it initialises another module than the matrix's.
    with suppress(RuntimeError):
        with register_module_module_registration_hook(_drop_matrices), around_initialization(_initialize_and_defer):
            model = build()
        if all(is_deferred(weight) for weight in model.parameters() if weight.ndim > 1):
            return model
    fallbacks.fell_back("Drawing weights a layer at a time", "the model does not initialise each module by itself")
    torch.set_rng_state(random_state)
    return build()


def _drop_matrices(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Free the values that a module's constructor has generated, since the initialisation will replace them."""
    if not module:
        return
    for weight in _matrices(module).values():
        if not is_deferred(weight):
            drop_values(weight)


def _initialize_and_defer(model: PreTrainedModel, module: nn.Module, initialize_stock: Callable[[], None]) -> None:
    matrices = _matrices(module)
    if is_initialized(module) or not matrices:
        initialize_stock()
        return
    random_state = torch.get_rng_state()
    for weight in matrices.values():
        weight.data = weight.new_full(weight.shape, torch.nan)  # NaNs that remain show what the family leaves out.
    uninitialized = _with_empty_parameters(module, device="meta")
    initialize_stock()
    for name, weight in matrices.items():
        if not weight.isnan().any():
            defer(weight, partial(_generate_again, model, uninitialized, name, random_state))


def _generate_again(model: PreTrainedModel, uninitialized: nn.Module, name: str, random_state: Tensor) -> Tensor:
    module = _with_empty_parameters(uninitialized, device="cpu")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.set_rng_state(random_state)
        initialize(model, module)
    return module.get_parameter(name).data


def _with_empty_parameters(module: nn.Module, *, device: str) -> nn.Module:
    """Return a shallow copy of a module, with new parameters of the same shapes and no values yet."""
    parameters = parameter_slots(module)
    for name, weight in parameters.items():
        if weight is not None:
            parameters[name] = nn.Parameter(torch.empty_like(weight, device=device))
    return shallow_copy(module, parameters=parameters)


def _matrices(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters(recurse=False) if weight.ndim > 1}
