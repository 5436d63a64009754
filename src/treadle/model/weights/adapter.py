"""A model's LoRA adapter under peft's names, so that `PeftModel.from_pretrained` gives the trained model's logits."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel

from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.lora import ADAPTER_NAME, PEFT_PREFIX, kept_with_adapter, lora_layers
from treadle.model.loading.scalar_head import head_modules, head_weights
from treadle.model.quantized import is_quantized
from treadle.model.token_rows import TokenRows
from treadle.model.weights.folder import FolderContents
from treadle.model.weights.stream import all_in, stream_of_tensors

if TYPE_CHECKING:
    from peft import LoraConfig


def adapter_contents(
    model: PreTrainedModel, dtype: torch.dtype, *, base: tuple[str, str | None], matrices_only: bool = False
) -> FolderContents:
    """Return the adapter's weights and config. `base` is the name and revision of the model that it goes on.

    `matrices_only` leaves out everything but LoRA's own matrices, for a server that has the rest already.
    """
    from peft import get_peft_model_state_dict

    config = copy.deepcopy(model.peft_config[ADAPTER_NAME])
    config.base_model_name_or_path, config.revision = base
    config.inference_mode = True
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    if not matrices_only:
        weights |= _other_weights(model, config)
    named = {PEFT_PREFIX + name: weight for name, weight in weights.items()}
    return FolderContents(weights=stream_of_tensors(named, all_in(dtype)), config=config)


def why_servers_cannot_apply(model: PreTrainedModel) -> str | None:
    """Return what keeps vLLM and SGLang from applying the model's adapter to its base, or None if nothing does.

    They apply plain LoRA on linear layers. Whatever else an adapter has, they refuse or pass over.
    """
    layers = lora_layers(model).values()
    if is_quantized(model):
        return "it was trained over quantised weights"
    if any(isinstance(module, TokenRows) for module in model.modules()):
        return "it has trained rows of the embeddings"
    if kept_with_adapter(model) or has_scalar_head(model):
        return "it has whole weights beside LoRA's matrices"
    if model.peft_config[ADAPTER_NAME].use_dora:
        return "it uses DoRA"
    if any(hasattr(layer, "parameter_name") for layer in layers):
        return "it adapts stacked experts"
    return None


def _other_weights(model: PreTrainedModel, config: LoraConfig) -> dict[str, Tensor]:
    """Return the whole modules, replaced base weights and token rows of an adapter, and enter them in `config`."""
    weights = kept_with_adapter(model)
    if has_scalar_head(model):
        config.modules_to_save = sorted({*head_modules(model), *(config.modules_to_save or ())})
        weights |= head_weights(model)

    token_ids: dict[str, list[int]] = {}
    saved_deltas: set[Tensor] = set()
    for path, layer in model.named_modules():
        if not isinstance(layer, TokenRows):
            continue
        path_in_peft = f"{path}.token_adapter"
        for name in list(weights):
            if name.startswith(f"{path}."):
                weights[path_in_peft + name.removeprefix(path)] = weights.pop(name)
        if layer.delta not in saved_deltas:  # peft gives a tied head the embedding's rows by itself.
            saved_deltas.add(layer.delta)
            token_ids[path] = layer.ids.tolist()
            weights[f"{path_in_peft}.trainable_tokens_delta"] = layer.rows()
    config.trainable_token_indices = token_ids or None
    return weights
