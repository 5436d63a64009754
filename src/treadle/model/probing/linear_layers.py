"""Finds the linear layers on which a LoRA adapter cannot work, by running a tiny model of the same architecture."""

import re
from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.model.loading.stock import quietly
from treadle.model.probing.tiny_config import WINDOW
from treadle.model.probing.tiny_model import CannotShrink, tiny_model

_BYPASSED = "has its weight read directly by the module that holds it"
_NO_GRADIENT = "gets no gradient"

_REASONS: dict[tuple[type, str], dict[str, str]] = {}  # by the model's class and config, and then by a kind of layer


def unadaptable_layers(model: PreTrainedModel) -> dict[str, str]:
    """Return why an adapter cannot work on some of the model's linear layers, by their paths. It needs no weights."""
    key = (type(model), model.config.to_json_string())
    if key not in _REASONS:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]), torch.enable_grad(), quietly():
            _REASONS[key] = _probe(model)
    reasons = _REASONS[key]
    return {path: reasons[_kind_of(path)] for path, _ in model.named_modules() if _kind_of(path) in reasons}


def _probe(model: PreTrainedModel) -> dict[str, str]:
    try:
        tiny = tiny_model(model)
    except CannotShrink:  # Then nothing speaks against any layer.
        return {}
    uses = Counter(weight for _, weight in tiny.named_parameters(remove_duplicate=False))
    layers = {}
    for path, module in tiny.named_modules():
        if type(module) is nn.Linear and uses[module.weight] == 1:  # A tied head's weight is rightly read elsewhere.
            layers[module] = _kind_of(path)

    called: set[str] = set()
    reached: set[str] = set()

    def as_adapted(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """Give this call no gradient for the weight, so that any which the weight gets comes from another reader."""
        called.add(layers[layer])
        output = F.linear(inputs[0], layer.weight.detach(), layer.bias)
        if torch.is_grad_enabled():
            output.requires_grad_().register_hook(lambda _: reached.add(layers[layer]))
        return output.clone()

    for layer in layers:
        layer.register_forward_hook(as_adapted)
    tiny(input_ids=torch.arange(1, 4 * WINDOW)[None], use_cache=False).logits.sum().backward()

    reasons = dict.fromkeys(called - reached, _NO_GRADIENT)
    for layer, kind in layers.items():
        if layer.weight.grad is not None:
            reasons[kind] = _BYPASSED
    return reasons


def _kind_of(path: str) -> str:
    """Return a module's path without the numbers of its layer and expert, of which the tiny model has fewer."""
    return re.sub(r"\.\d+\b", ".*", path)
