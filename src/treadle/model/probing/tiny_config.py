"""Shrinks a real model's config to that of a tiny model, which still has each of its kinds of layer."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig

from treadle.model.shape import shape_of

VOCABULARY = 96
WINDOW = 5
_WIDTH = 32

Sizes = Mapping[str, float]  # by the name of a config's field. Families have many names for the same size.
LayerOverrides = dict[int, dict[str, Any]]  # by a layer's index, the settings that it has for itself


def _all(size: float, names: str) -> dict[str, float]:
    return dict.fromkeys(names.split(), size)


# No other size depends on these. Windows and caps are small enough to have an effect on a short sample.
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
    "local_attention": 2 * WINDOW,  # ModernBERT's window reaches half of this to each side.
    **_all(8, "index_topk indexer_budget"),
    **_all(2, "n_input_layers n_recurrent_layers n_output_layers"),
    **_all(4, "laurel_rank adapter_rank"),
    **_all(1, "n_group topk_group"),
    "attn_logit_softcapping": 2.0,
    "initializer_range": 1.0,  # The weights are drawn anew, but nGPT's layers divide by this.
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
_SMALLEST = _FREE | _HEADS | _WIDTHS
_TOWER = {
    **_all(16, "hidden_size intermediate_size"),
    **_all(2, "num_hidden_layers depth num_blocks"),
    **_all(1, "num_attention_heads num_heads num_key_value_heads"),
}
# A list of numbers with one entry for each layer names a kind of layer only by its first few entries.
_LAYERS_WITH_NUMBERED_KINDS = 8


def sizes_to_try(config: PreTrainedConfig) -> Iterator[Sizes]:
    """Yield sizes for `shrunk`, from the smallest on. In some families sizes depend on each other in unknown ways."""
    shape = shape_of(config)
    width_of_four_heads = {"hidden_size": 4 * shape.width // max(shape.heads, 4)}
    yield _SMALLEST
    yield {name: size for name, size in _SMALLEST.items() if not name.endswith(("head_dim", "rotary_dim"))}
    yield _FREE | _HEADS | width_of_four_heads
    yield _FREE | width_of_four_heads
    yield _FREE


def shrunk(config: PreTrainedConfig, sizes: Sizes = _SMALLEST) -> PreTrainedConfig:
    """Return a copy of a config, whose language model has few layers and those of these sizes that it knows."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if "num_attention_heads" in sizes:
        shape = shape_of(config)
        kv_heads = 4 if shape.kv_heads == shape.heads else 2
        sizes = {**sizes, **_all(kv_heads, "num_key_value_heads swa_num_key_value_heads")}
    keep_first_layers(text, least=6 if hasattr(text, "n_recurrent_layers") else 2)
    for name in text.sub_configs:  # These are towers inside the language model.
        tower = getattr(text, name)
        if hasattr(tower, "hidden_size"):
            _update_known(tower, _TOWER)

    overrides = _take_overrides(text)
    for name, size in sizes.items():
        _resize(text, name, size)
    if overrides:
        text.per_layer_config = _shrunk_overrides(overrides, sizes)

    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        for part in (config, text):
            if getattr(part, name, None) is not None:
                setattr(part, name, 0)
    return config


def shrink_vision_tower(config: PreTrainedConfig) -> None:
    """Make the vision tower of a shrunk config small too. It still takes the real model's images."""
    tower = config.vision_config
    sizes: dict[str, object] = {**_TOWER, "out_hidden_size": shape_of(config).width}
    for name in ("fullatt_block_indexes", "deepstack_visual_indexes"):
        if getattr(tower, name, None):
            sizes[name] = [0]
    _update_known(tower, sizes)


def keep_first_layers(config: PreTrainedConfig, least: int) -> int:
    """Cut a text config to `least` layers, or to as many more as hold one of each kind. Return how many are left."""
    depth = shape_of(config).layers
    overrides = _take_overrides(config)
    per_layer = {}
    for name, value in vars(config).items():
        if isinstance(value, list) and len(value) == depth:
            per_layer[name] = value

    keep = min(depth, max(least, _last_new_kind(config, per_layer) + 1))
    if getattr(config, "num_kv_shared_layers", 0):  # The last layers read the keys and values of earlier ones.
        config.num_kv_shared_layers = min(2, depth - keep)
        keep += config.num_kv_shared_layers

    for name, kinds in per_layer.items():
        setattr(config, name, kinds[:keep])
    with suppress(AttributeError, NotImplementedError):  # In some families it follows from one of the lists.
        config.num_hidden_layers = keep
    if overrides:
        config.per_layer_config = {layer: settings for layer, settings in overrides.items() if layer < keep}
    return keep


def _last_new_kind(config: PreTrainedConfig, per_layer: dict[str, list[object]]) -> int:
    """Return the index of the last layer that is of a kind that no earlier layer is."""
    block_types = getattr(config, "layers_block_type", None) or []
    layer_types = getattr(config, "layer_types", None) or []
    firsts = [getattr(config, name, None) or 0 for name in ("first_k_dense_replace", "num_dense_layers")]
    for kinds in (*per_layer.values(), layer_types, block_types):
        for kind in kinds:
            first = kinds.index(kind)
            if isinstance(kind, str) or first < _LAYERS_WITH_NUMBERED_KINDS:
                firsts.append(first)

    hybrids = [index for index, kind in enumerate(block_types) if kind == "hybrid"]
    if getattr(config, "attn_layer_period", None) and len(hybrids) > 1:  # Zamba ties these layers, so it needs two.
        firsts.append(hybrids[1])
    return max(firsts)


def _resize(config: PreTrainedConfig, name: str, size: float) -> None:
    """Set a size, unless the config lacks it, has it switched off, or computes it from others."""
    before = getattr(config, name, None)
    if not before or isinstance(getattr(type(config), name, None), property):
        return
    if isinstance(before, list):
        setattr(config, name, [size] * len(before))
    else:
        setattr(config, name, size)


def _update_known(config: PreTrainedConfig, sizes: Mapping[str, object]) -> None:
    config.update({name: size for name, size in sizes.items() if hasattr(config, name)})


def _take_overrides(config: PreTrainedConfig) -> LayerOverrides:
    """Remove the settings that single layers have for themselves, and return them."""
    if not getattr(config, "is_heterogeneous", False):
        return {}
    overrides = {int(layer): settings for layer, settings in config.to_dict()["per_layer_config"].items()}
    config.per_layer_config = None
    return overrides


def _shrunk_overrides(overrides: LayerOverrides, sizes: Sizes) -> LayerOverrides:
    """Shrink the single layers' own settings. Their heads stay wider than the other layers', so they still differ."""
    sizes = dict(sizes)
    if "head_dim" in sizes:
        sizes["head_dim"] *= 2
    result = {}
    for layer, settings in overrides.items():
        result[layer] = {name: sizes.get(name, value) if value else value for name, value in settings.items()}
    return result
