"""Has transformers build a model: with the weights of a folder or a hub repository, or with random ones."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from treadle.errors import require
from treadle.internals.torch import persistent_buffer_slots
from treadle.internals.transformers import initialize
from treadle.model.loading.hub import Repository, as_input_error
from treadle.model.loading.mixed_types import restore_stored_values
from treadle.model.loading.quantize import ask_to_dequantize, replace_stored_layers, stored_method
from treadle.model.loading.scalar_head import head_weights, new_matrix
from treadle.model.shape import shape_of


@contextmanager
def quietly() -> Iterator[None]:
    """Inside the block, `transformers` logs only errors."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


def load_pretrained(
    repository: Repository, config: PreTrainedConfig, dtype: torch.dtype | None, *, towers: bool
) -> PreTrainedModel:
    """Load a model in `dtype`, or with None in its stored type, so that its weights stay memory-mapped.

    With `towers`, a multimodal model is loaded whole. An encoder is always loaded as a classifier. If it is none yet,
    it gets random values for as much of the head as its files lack.
    """
    needs_head = describes_encoder(config) and not describes_scalar_head(config)
    config = copy.deepcopy(config)
    stated_dtype = config.dtype
    config.dtype = None  # The stored weights tell their type more reliably than the config does.
    is_quantized = stored_method(config) is not None
    ask_to_dequantize(config)
    with (
        as_input_error(f"The weights of the model {repository.name} cannot be loaded"),
        quietly() if needs_head else nullcontext(),  # transformers would warn of the head's missing weights.
        torch.random.fork_rng(devices=[], enabled=needs_head),
    ):
        model, report = _auto_class(config, towers=towers).from_pretrained(
            repository.name,
            revision=repository.commit,
            config=config,
            dtype=dtype or "auto",
            trust_remote_code=False,
            # transformers would fetch kernels that no probe has seen, and swap them between training and eval mode.
            use_kernels=False,
            output_loading_info=True,
            device_map="cpu" if is_quantized else None,
            **_attention_settings(config),
        )
    missing = sorted(report["missing_keys"])
    if needs_head:
        missing = _start_head(model, missing)
    require(not missing, f"{repository.name} lacks {len(missing)} weights, such as {', '.join(missing[:3])}.")
    if is_quantized:
        replace_stored_layers(model)
    elif dtype in (None, stated_dtype):
        restore_stored_values(model, repository)
    if dtype is None:
        _widen_buffers(model)
    return model


def _start_head(model: PreTrainedModel, missing: list[str]) -> list[str]:
    """Draw the head's missing matrices in float32, whatever type the model has, and return the other missing names."""
    weights = head_weights(model)
    for name in missing:
        if name in weights and weights[name].ndim > 1:
            weights[name].data = new_matrix(*weights[name].shape)
    return [name for name in missing if name not in weights]


def build_random(config: PreTrainedConfig, dtype: torch.dtype | None, *, towers: bool) -> PreTrainedModel:
    """Build a model with its family's own initialisation, in `dtype` or with None in float32."""
    auto_class = _auto_class(config, towers=towers)
    return auto_class.from_config(copy.deepcopy(config), dtype=dtype or torch.float32, **_attention_settings(config))


def describes_scalar_head(config: PreTrainedConfig) -> bool:
    """Return whether a config is that of a reward model or a classifier, which predicts no tokens."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def describes_encoder(config: PreTrainedConfig) -> bool:
    """Return whether a config is that of an encoder, such as BERT, which transformers can make a classifier of."""
    if type(config) not in MODEL_FOR_MASKED_LM_MAPPING or type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return False
    if config.is_encoder_decoder or getattr(config, "is_decoder", False) or getattr(config, "causal", False):
        return False
    return not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in config.architectures or ())


def _auto_class(config: PreTrainedConfig, *, towers: bool) -> type[AutoModelForCausalLM]:
    """Return the class that loads the model. AutoModelForCausalLM loads only the text model of a multimodal one."""
    if describes_scalar_head(config) or describes_encoder(config):
        return AutoModelForSequenceClassification
    if towers or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _attention_settings(config: PreTrainedConfig) -> dict[str, str]:
    if shape_of(config).attention_cap:
        return {"attn_implementation": "eager"}  # The default, SDPA, silently ignores a cap on the attention scores.
    return {}


def _widen_buffers(model: PreTrainedModel) -> None:
    """Make every floating-point buffer float32.

    A buffer that is computed and not stored, such as Gemma's embedding scale, has been rounded to the weights' type. So
    it is computed again, by initialising its module in a copy of the model that has no weights to overwrite.
    """
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config))
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if not buffer.is_floating_point() or buffer.dtype == torch.float32:
                continue
            widened = buffer.float()
            setattr(module, name, widened)
            if name not in persistent_buffer_slots(module):
                twin = skeleton.get_submodule(path)
                setattr(twin, name, widened)
                initialize(_innermost_model(skeleton, path), twin)


def _innermost_model(model: PreTrainedModel, path: str) -> PreTrainedModel:
    """Return the smallest model that holds the module at `path`. It is the one that initialises that module."""
    innermost = model
    module = model
    for name in filter(None, path.split(".")):
        module = getattr(module, name)
        if isinstance(module, PreTrainedModel):
            innermost = module
    return innermost
