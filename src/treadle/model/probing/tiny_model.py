"""Builds a tiny random model with the architecture of a real one, on which a fast path can be checked in a moment."""

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from treadle.errors import TreadleError, first_line
from treadle.internals.transformers import choose_attention
from treadle.model.backbone import body_of, tower_weights
from treadle.model.loading.deferred import replace_weights
from treadle.model.loading.stock import quietly
from treadle.model.probing.tiny_config import WINDOW, shrink_vision_tower, shrunk, sizes_to_try
from treadle.model.recurrent.operations import install
from treadle.model.shape import shape_of

_MOST_PARAMETERS = 60_000_000


class CannotShrink(TreadleError):
    """No tiny model could be made of a config."""


def tiny_model(model: PreTrainedModel, *, towers: bool = False) -> PreTrainedModel:
    """Return a tiny float32 model of the same class, on the CPU, in eval mode, with the stock eager attention.

    It has every kind of layer, a small window, and weights that are large enough to show a difference. Any tower is
    left empty, unless `towers` asks for one that takes the real model's images and tokens. The global random state is
    left as it was.
    """
    errors = []
    for sizes in sizes_to_try(model.config):
        if towers:
            sizes = {**sizes, "vocab_size": shape_of(model.config).vocabulary}
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), quietly():
                config = shrunk(model.config, sizes)
                if towers:
                    shrink_vision_tower(config)
                return _build(type(model), config, towers=towers)
        except Exception as error:  # A config or a layer may object in any way.
            errors.append(error)
    raise CannotShrink(
        "treadle cannot make the tiny copy of it on which fast paths are checked. That is a gap in treadle, and no "
        f"fault of the model ({first_line(errors[0])})"
    )


def _build(model_class: type[PreTrainedModel], config: PreTrainedConfig, *, towers: bool) -> PreTrainedModel:
    config.dtype = torch.float32
    choose_attention(config, "eager")
    with init_empty_weights(include_buffers=False):
        tiny = model_class(config).eval()
    tiny.tie_weights()
    install(type(body_of(tiny)).__module__)  # Otherwise a library of GPU kernels would get this model's CPU tensors.
    left_empty = set() if towers else tower_weights(tiny)
    if sum(weight.numel() for weight in set(tiny.parameters()) - left_empty) > _MOST_PARAMETERS:
        raise CannotShrink("it stays too large")

    generator = torch.Generator().manual_seed(0)

    def new_weight(path: str, name: str, weight: nn.Parameter) -> nn.Parameter:
        if weight in left_empty:
            return nn.Parameter(torch.zeros(0), requires_grad=False)
        return _random_weight(name, weight.shape, generator)

    replace_weights(tiny, new_weight)
    logits = tiny.float()(input_ids=torch.arange(1, 4 * WINDOW)[None], use_cache=False).logits
    if not logits.isfinite().all():
        raise CannotShrink("its logits are not finite")
    return tiny


def _random_weight(name: str, shape: torch.Size, generator: torch.Generator) -> nn.Parameter:
    if len(shape) > 1:
        mean = 0.0
        spread = min(0.25, 0.7 / shape[-1] ** 0.5)
    else:
        mean = 0.4
        spread = 0.1
    if name.endswith("A_log"):  # This is a recurrence's rate of decay, and it must not forget at once.
        mean = -2.5
    return nn.Parameter(mean + spread * torch.randn(shape, generator=generator))
