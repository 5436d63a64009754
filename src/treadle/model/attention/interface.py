"""Our entry in `transformers`' `AttentionInterface`, which hands each layer's attention to the current forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from treadle.model.running import current_pass

IMPLEMENTATION = "treadle"

# These keywords are either honoured or cannot change attention's result. A model that passes any other is not packed.
_KNOWN = {
    *("scaling", "sliding_window", "softcap", "s_aux", "dropout", "is_causal", "treadle_attend"),
    *("position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "deterministic"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


@dataclass(frozen=True)
class AttentionCall:
    """One layer's request for attention. It has no mask, since the forward pass knows which tokens see each other."""

    layer: int  # the operation's number in the pass; -1 inside a compiled layer, since all layers share one graph
    query: Tensor  # [1, heads, tokens, head_dim], already rotated
    key: Tensor  # [1, kv_heads, tokens, head_dim], already rotated
    value: Tensor  # [1, kv_heads, tokens, value_dim]
    scale: float
    window: int | None  # A query sees only the keys that are fewer than this many positions before it.
    softcap: float | None  # Scores become softcap * tanh(score / softcap).
    dropout: float
    sinks: Tensor | None = None  # [heads]; the score of one more key, whose value is zero
    grid: int = 1  # This equals `window` in chunked attention. `Window` in ranges.py explains it.


# An `Attend` function computes a forward pass's attention. It returns [1, tokens, heads, value_dim].
Attend = Callable[[AttentionCall], Tensor]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Turn a call from a model's attention module into an `AttentionCall`. The None stands for attention's weights."""
    _refuse_unsupported(attention_mask, kwargs)
    if torch.compiler.is_compiling():  # The compiler cannot follow `current_pass`.
        attend = kwargs["treadle_attend"]
        number = -1
        positions = kwargs.get("position_ids")
    else:
        forward = current_pass()
        assert forward
        attend = kwargs.get("treadle_attend", forward.attend)
        number = forward.number()
        positions = forward.positions
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        assert positions is not None
        query = _rescaled_by_position(module, query, positions)

    scale = kwargs.get("scaling")
    if scale is None:
        scale = query.shape[-1] ** -0.5
    chunk_size = _chunk_size(module)
    call = AttentionCall(
        layer=number,
        query=query.to(value.dtype),  # Under autocast, the rotary embedding leaves queries and keys in float32.
        key=key.to(value.dtype),
        value=value,
        scale=scale,
        window=chunk_size or _sliding_window(module, kwargs),
        softcap=kwargs.get("softcap"),
        dropout=kwargs.get("dropout", 0.0),
        sinks=kwargs.get("s_aux"),
        grid=chunk_size or 1,
    )
    return attend(call), None


def _refuse_unsupported(attention_mask: Tensor | None, kwargs: dict[str, Any]) -> None:
    """Raise if the model asks for something that an `AttentionCall` cannot say. The message is shown to the user."""
    if attention_mask is not None:
        raise NotImplementedError("its attention builds a mask or a bias of its own")
    for name, given in kwargs.items():
        if name not in _KNOWN and given is not None:
            raise NotImplementedError(f"its attention takes `{name}`, which treadle does not know")
    if kwargs.get("is_causal") is False:
        raise NotImplementedError("its attention is not causal")


# The functions below take any family's attention module, whose attributes no common class declares.


def _layer_types(module: Any) -> Sequence[str]:
    config = getattr(module, "config", None)
    return getattr(config, "layer_types", None) or ()


def _chunk_size(module: Any) -> int | None:
    """Return the size of the chunks within which this layer attends, or None if it has no chunked attention."""
    layer_types = _layer_types(module)
    if "chunked_attention" in layer_types and layer_types[module.layer_idx] == "chunked_attention":
        return module.config.attention_chunk_size
    return None


def _sliding_window(module: Any, kwargs: dict[str, Any]) -> int | None:
    """Return this layer's sliding window. Some families pass it only in the mask, so their config must be read."""
    if "sliding_window" in kwargs:
        return kwargs["sliding_window"]
    layer_types = _layer_types(module)
    if layer_types and "sliding_attention" not in layer_types:
        return None
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    config = getattr(module, "config", None)
    return getattr(config, "sliding_window", None)


def _rescaled_by_position(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Correct Llama 4's queries. It has scaled each by its place in the row, but means its position in its own text."""

    def factor(position: Tensor) -> Tensor:
        steps = torch.floor((position.float() + 1) / module.floor_scale)
        return torch.log1p(steps) * module.attn_scale + 1

    places = torch.arange(query.shape[2], device=query.device)
    correction = factor(positions.flatten()) / factor(places)
    return query * correction[:, None]


AttentionInterface.register(IMPLEMENTATION, _attention)
