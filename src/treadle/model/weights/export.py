"""Exports a trained model or its LoRA adapter, with its tokenizer, its end tokens and its model card."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.hub import CLASSIFIER_CONFIG
from treadle.model.loading.scalar_head import is_encoder, labels_of
from treadle.model.loading.source import ModelSource, as_token_list
from treadle.model.options import Dtype
from treadle.model.quantized import is_quantized
from treadle.model.weights.adapter import adapter_contents, why_servers_cannot_apply
from treadle.model.weights.folder import contents_of, write_folder
from treadle.model.weights.merge import merged_view
from treadle.model.weights.original import contents_like_original
from treadle.model.weights.rounding import MeasuredCast, rounded_for_export
from treadle.model.weights.scoring import scoring_tokenizer

logger = logging.getLogger(__name__)


def export_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    dtype: Dtype,
    *,
    stop_tokens: Sequence[int] = (),
    original: ModelSource | None = None,
    card: str | None = None,
    records: Mapping[str, bytes] | None = None,
) -> None:
    """Write a Hugging Face folder with any LoRA merged, and leave `model` as it is.

    `stop_tokens` become its EOS tokens. `original` is the model that training started from, whose other tensors,
    files and config values the folder keeps.
    """
    view = merged_view(model)
    generation_config = _generation_config(view, stop_tokens)
    if _reads_last_token(view):
        tokenizer = scoring_tokenizer(tokenizer, is_classifier=bool(labels_of(view)))
        _name_pad_token(view.config, tokenizer)
    elif _is_new_end_token(tokenizer.eos_token_id, stop_tokens, original):
        _name_end_token(view.config.get_text_config(), tokenizer.eos_token_id)

    measured = MeasuredCast() if is_quantized(model) else None
    cast = measured or rounded_for_export
    requested = _requested_type(dtype)
    if original:
        contents = contents_like_original(
            view, original, requested, tokenizer=tokenizer, generation_config=generation_config, cast=cast
        )
    else:
        contents = contents_of(view, requested or torch.float32, cast=cast)
        contents = replace(contents, generation_config=generation_config, tokenizer=tokenizer)
    write_folder(folder, replace(contents, card=card, records=records or {}))
    if measured:
        logger.info("The merged model is built on the quantised base weights that it was trained over.")
        if measured.relative_error():
            logger.info("Rounding has changed its weights by %.2g%%.", 100 * measured.relative_error())


def export_adapter(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    folder: Path,
    dtype: Dtype,
    *,
    base: tuple[str, str | None],
    stop_tokens: Sequence[int] = (),
    card: str | None = None,
    records: Mapping[str, bytes] | None = None,
) -> None:
    """Write the LoRA adapter alone, for peft, with the same tokenizer and end tokens as `export_model` writes.

    `base` is the name and revision of the model that the adapter goes on. The type "auto" is float32.
    """
    contents = adapter_contents(model, _requested_type(dtype) or torch.float32, base=base)
    generation_config = _generation_config(model, stop_tokens)
    config = copy.deepcopy(model.config)
    if _reads_last_token(model):
        tokenizer = scoring_tokenizer(tokenizer, is_classifier=bool(labels_of(model)))
        _name_pad_token(config, tokenizer)
    if labels_of(model):
        config.architectures = [type(model).__name__]
        contents = replace(contents, files={CLASSIFIER_CONFIG: config.to_json_string().encode()})
    reason = why_servers_cannot_apply(model)
    if reason:
        advice = (
            f"In vLLM or SGLang, serve the merged model and not this adapter, because {reason}. The merged model is "
            "`model/` in the run's folder, and `treadle export ADAPTER --to FOLDER` writes it too."
        )
        logger.info("%s: %s", folder, advice)
        if card:
            card += f"\n## Serving\n\n{advice}\n"
    contents = replace(contents, generation_config=generation_config, tokenizer=tokenizer)
    write_folder(folder, replace(contents, card=card, records=records or {}))


def _reads_last_token(model: PreTrainedModel) -> bool:
    """Return whether transformers will apply the model's head to the last token that is not padding."""
    return has_scalar_head(model) and not is_encoder(model)


def _name_pad_token(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    config.pad_token_id = tokenizer.pad_token_id
    config.get_text_config().pad_token_id = tokenizer.pad_token_id


def _requested_type(dtype: Dtype) -> torch.dtype | None:
    return None if dtype == "auto" else getattr(torch, dtype)


def _is_new_end_token(token: int | None, stop_tokens: Sequence[int], original: ModelSource | None) -> bool:
    """Return whether the export stops at this token, and the model that it came from does not."""
    original_stops = original.stop_tokens() if original else []
    return token in stop_tokens and token not in original_stops


def _name_end_token(config: PreTrainedConfig, token: int) -> None:
    """Make sure that config.json names this EOS token, because converters such as llama.cpp's look for it there."""
    if token not in as_token_list(getattr(config, "eos_token_id", None)):
        config.eos_token_id = token


def _generation_config(model: PreTrainedModel, stop_tokens: Sequence[int]) -> GenerationConfig | None:
    """Return a copy of the model's generation config that stops at all of `stop_tokens`."""
    if not model.can_generate():
        return None
    config = copy.deepcopy(model.generation_config)
    if set(stop_tokens) <= set(as_token_list(config.eos_token_id)):
        return config
    if len(stop_tokens) == 1:
        config.eos_token_id = stop_tokens[0]
    else:
        config.eos_token_id = list(stop_tokens)
    return config
