"""A tiny random model with the architecture of a real one, on which a fast path can be checked in a moment."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from treadle.errors import TreadleError, first_line
from treadle.internals.transformers import choose_attention
from treadle.model.backbone import Model, body_of, tower_weights
from treadle.model.loading.deferred import with_weights
from treadle.model.recurrent.operations import install
from treadle.model.shape import shape_of

VOCABULARY = 96
WINDOW = 5
_WIDTH = 32
_MOST_PARAMETERS = 60_000_000


def _all(size: float, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), size)


# Sizes that no other size depends on. Windows and caps are small enough to bite on a short sample.
_FREE = {
    **_all(VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    **_all(48, "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim intermediate_size_mlp d_ff dff"),
    **_all(48, "dense_intermediate_size mlp_intermediate_size shared_intermediate_size prefix_dense_intermediate_size"),
    **_all(16, "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    **_all(16, "expert_ffn_hidden_size expert_intermediate_size moe_latent_size q_lora_rank kv_lora_rank"),
    **_all(8, "num_experts num_local_experts n_routed_experts moe_num_experts hidden_size_per_layer_input"),
    **_all(2, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts zero_expert_num"),
    **_all(WINDOW, "sliding_window window_size attention_chunk_size attention_window_size floor_scale"),
    **_all(WINDOW, "sliding_window_size keep_window_size block_size"),
    **_all(8, "index_topk indexer_budget"),
    **_all(2, "n_input_layers n_recurrent_layers n_output_layers"),
    **_all(4, "laurel_rank adapter_rank"),
    **_all(1, "n_group topk_group"),
    "attn_logit_softcapping": 2.0,
    "initializer_range": 1.0,  # the weights are drawn anew, but nGPT's layers divide by this
    "final_logit_softcapping": 3.0,
}
_HEADS = {
    **_all(4, "num_attention_heads decoder_attention_heads swa_num_attention_heads linear_num_value_heads"),
    **_all(2, "linear_num_key_heads"),
}
_WIDTHS = {
    **_all(_WIDTH, "hidden_size word_embed_proj_dim embedding_size embedding_dim lru_width"),
    **_all(8, "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim"),
    **_all(8, "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size"),
    **_all(2, "n_groups mamba_n_groups"),
    **_all(16, "qk_head_dim attention_head_dim mamba_headdim"),
    **_all(4, "n_mamba_heads"),
    "attention_hidden_size": 2 * _WIDTH,
    **_all(8, "mamba_chunk_size chunk_size"),
    "mamba_d_ssm": 2 * _WIDTH,
    "num_heads": 8,
    "rotary_dim": 4,
}
_TOWER = {
    **_all(16, "hidden_size intermediate_size"),
    **_all(2, "num_hidden_layers depth num_blocks"),
    **_all(1, "num_attention_heads num_heads num_key_value_heads"),
}


class CannotShrink(TreadleError):
    """No tiny model could be made of a config."""


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' remarks, which would be about a tiny model and not the user's."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def tiny_model(model: Model, *, towers: bool = False) -> Model:
    """A float32 CPU model of the same class in eval mode, with stock eager attention.

    Any tower is left empty, unless `towers` asks for one that takes the images and the tokens of the real model.

    It has every layer type, a small window and weights large enough to show a difference. The global random state is
    left as it was. Where sizes depend on each other in ways that we do not know, more of them stay as they are.
    """
    shape, faults = shape_of(model.config), []
    whole_heads = {"hidden_size": 4 * shape.width // max(shape.heads, 4)}
    smallest = _FREE | _HEADS | _WIDTHS
    real_heads = {name: size for name, size in smallest.items() if not name.endswith(("head_dim", "rotary_dim"))}
    for sizes in (smallest, real_heads, _FREE | _HEADS | whole_heads, _FREE | whole_heads, _FREE):
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), quietly():
                config = shrunk(model.config, {**sizes, "vocab_size": shape.vocabulary} if towers else sizes)
                return _built(type(model), _with_small_tower(config) if towers else config, towers)
        except Exception as error:  # a config or a layer may object in any way
            faults.append(error)
    raise CannotShrink(
        "treadle cannot make the tiny copy of it on which fast paths are checked. That is a gap in treadle, and no "
        f"fault of the model ({first_line(faults[0])})"
    )


def _with_small_tower(config: Any) -> Any:
    tower = config.vision_config
    sizes = _TOWER | {"out_hidden_size": shape_of(config).width}
    sizes |= {name: [0] for name in ("fullatt_block_indexes", "deepstack_visual_indexes") if getattr(tower, name, None)}
    tower.update({name: size for name, size in sizes.items() if hasattr(tower, name)})
    return config


def _built(kind: type, config: Any, with_towers: bool) -> Model:
    config.dtype = torch.float32
    choose_attention(config, "eager")
    with init_empty_weights(include_buffers=False):
        small = kind(config).eval()
    small.tie_weights()
    install(type(body_of(small)).__module__)  # or a library of GPU kernels would get this model's CPU tensors
    towers, generator = set() if with_towers else tower_weights(small), torch.Generator().manual_seed(0)
    if sum(weight.numel() for weight in set(small.parameters()) - towers) > _MOST_PARAMETERS:
        raise CannotShrink("it stays too large")

    def drawn(path: str, name: str, weight: nn.Parameter) -> nn.Parameter:
        noise = torch.randn(0 if weight in towers else weight.shape, generator=generator)
        spread = min(0.25, 0.7 / weight.shape[-1] ** 0.5) if weight.ndim > 1 else 0.1
        mean = -2.5 if name.endswith("A_log") else 0.4 * (weight.ndim < 2)  # a recurrence must not forget at once
        return nn.Parameter(mean + spread * noise, weight not in towers)

    with_weights(small, drawn)
    if not small.float()(input_ids=torch.arange(1, 4 * WINDOW)[None], use_cache=False).logits.isfinite().all():
        raise CannotShrink("its logits are not finite")
    return small


def shrunk(config: Any, sizes: dict[str, Any] = _FREE | _HEADS | _WIDTHS) -> Any:
    """A copy of a config, whose language model has those of these sizes that it knows, and few layers."""
    config = copy.deepcopy(config)
    text, shape = config.get_text_config(), shape_of(config)
    if "num_attention_heads" in sizes:
        sizes = sizes | _all(4 if shape.kv_heads == shape.heads else 2, "num_key_value_heads swa_num_key_value_heads")
    keep_first_layers(text, 6 if hasattr(text, "n_recurrent_layers") else 2)
    for name in text.sub_configs:  # towers that are inside the language model
        if hasattr(tower := getattr(text, name), "hidden_size"):
            tower.update({name: size for name, size in _TOWER.items() if hasattr(tower, name)})
    overrides = _take_overrides(text)
    for name, size in sizes.items():
        if (before := getattr(text, name, None)) and not isinstance(getattr(type(text), name, None), property):
            setattr(text, name, [size] * len(before) if isinstance(before, list) else size)
    if overrides:  # such a layer still differs from the others
        other = sizes | {name: 2 * sizes[name] for name in sizes.keys() & {"head_dim"}}
        text.per_layer_config = {
            layer: {name: size and other.get(name, size) for name, size in own.items()}
            for layer, own in overrides.items()
        }
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        for part in (config, text):
            if getattr(part, name, None) is not None:
                setattr(part, name, 0)
    return config


def _take_overrides(config: Any) -> dict[int, dict[str, Any]]:
    """Remove the settings that single layers have for themselves, and return them."""
    if not getattr(config, "is_heterogeneous", False):
        return {}
    overrides = {int(layer): own for layer, own in config.to_dict()["per_layer_config"].items()}
    config.per_layer_config = None
    return overrides


def keep_first_layers(config: Any, least: int) -> int:
    """Cut a text config to `least` layers, or to as many more as hold one of each kind. Returns how many."""
    depth, overrides = shape_of(config).layers, _take_overrides(config)
    per_layer = {name: kinds for name, kinds in vars(config).items() if isinstance(kinds, list) and len(kinds) == depth}
    lists = [*per_layer.values(), *(getattr(config, name, None) or () for name in ("layer_types", "layers_block_type"))]
    firsts = [kinds.index(kind) for kinds in lists for kind in kinds if isinstance(kind, str) or kinds.index(kind) < 8]
    if getattr(config, "attn_layer_period", None) and (kinds := lists[-1]) and kinds.count("hybrid") > 1:
        firsts.append(kinds.index("hybrid", kinds.index("hybrid") + 1))  # Zamba ties these layers, so it needs two
    dense = [getattr(config, name, None) or 0 for name in ("first_k_dense_replace", "num_dense_layers")]
    keep = min(depth, max(least, max(firsts + dense) + 1))
    if getattr(config, "num_kv_shared_layers", 0):  # the last layers read the keys and values of earlier ones
        config.num_kv_shared_layers = min(2, depth - keep)
        keep += config.num_kv_shared_layers
    for name, kinds in per_layer.items():
        setattr(config, name, kinds[:keep])
    with suppress(AttributeError, NotImplementedError):  # it follows from one of the lists
        config.num_hidden_layers = keep
    if overrides:
        config.per_layer_config = {layer: own for layer, own in overrides.items() if layer < keep}
    return keep
