"""Turns a model's folder into a GGUF file with llama.cpp's own tools, and keeps the file if it passes its check."""

import logging
import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from treadle.commands.export.gguf_check import Expected, check
from treadle.commands.export.llama_cpp import LlamaCpp
from treadle.commands.export.modelfile import write_modelfile
from treadle.errors import TreadleError, require
from treadle.inference.stops import reply_end_token, stop_tokens
from treadle.model.images.processor import give_images
from treadle.model.loading.hub import TOKENIZER_CONFIG, read_json
from treadle.model.loading.source import ModelSource, find_model
from treadle.model.options import Dtype
from treadle.model.weights.export import export_model
from treadle.model.weights.folder import json_bytes
from treadle.model.weights.original_tokenizer import added_tokens_of

logger = logging.getLogger(__name__)

_CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")  # The other types are made by the quantiser, from bf16.
_16_BIT_TYPES: dict[str, Dtype] = {"f16": "float16", "bf16": "bfloat16"}


def projector_of(gguf: Path) -> Path:
    """Return the file for the vision tower and projector of a GGUF file, named as llama.cpp's tools look for it."""
    return gguf.with_name(f"mmproj-{gguf.name}")


def write_gguf(tools: LlamaCpp, model: Path, to: Path, kind: str, *, with_projector: bool) -> None:
    """Write the file `to` in the type `kind`, and beside it a vision model's projector and a Modelfile for Ollama.

    `model` is a scratch folder that holds the model in float32. Files that fail their check are not kept.
    """
    kind = kind.lower()
    source = find_model(str(model))
    require(not (source.encoder or source.labels), "treadle writes GGUF only for models that generate text.")
    tokenizer = source.tokenizer()
    has_vision = give_images(tokenizer, source.config, source.processor) is not None
    stock = source.load(None)
    end_token = reply_end_token(stock, tokenizer)

    projector = None
    if has_vision and with_projector:
        projector = _convert_projector(tools, model, kind)
    file = _convert(tools, source, tokenizer, kind, end_token=end_token)
    expected = Expected(
        kind=kind, model=stock, tokenizer=tokenizer, end_token=end_token, takes_images=projector is not None
    )
    with tools.serving(file, projector) as server:
        report = check(server, expected)

    shutil.move(file, to)
    if projector:
        projector = Path(shutil.move(projector, projector_of(to)))
        report += f" Pass {projector.name} to llama.cpp as --mmproj."
    write_modelfile(to, projector, tokenizer, stop_tokens(stock, tokenizer))
    logger.info("%s", report)


def _convert_projector(tools: LlamaCpp, model: Path, kind: str) -> Path:
    projector = model.with_name("mmproj.gguf")
    try:
        tools.convert(model, projector, "f32" if kind == "f32" else "f16", projector=True)
    except TreadleError as error:
        raise TreadleError(
            f"The model's vision tower cannot be converted, so the file would see no pictures. {error}\n"
            "Try a newer llama.cpp, or pass --projector false for a file that takes text alone."
        ) from None
    return projector


def _convert(
    tools: LlamaCpp, source: ModelSource, tokenizer: PreTrainedTokenizerBase, kind: str, *, end_token: int | None
) -> Path:
    model = Path(source.name)
    converted = model.with_name("converted.gguf")
    converted_kind = kind if kind in _CONVERTER_TYPES else "bf16"
    folder = model
    if converted_kind in _16_BIT_TYPES:
        # The converter would round to nearest, which undoes small updates to a 16-bit model.
        folder = model.parent / "rounded" / model.name
        export_model(source.load(None), tokenizer, folder, _16_BIT_TYPES[converted_kind], original=source)
    _complete_tokenizer_config(folder, tokenizer, end_token)
    tools.convert(folder, converted, converted_kind)
    if folder != model:
        shutil.rmtree(folder)
    if kind == converted_kind:
        return converted
    quantized = model.with_name("quantized.gguf")
    tools.quantize(converted, quantized, kind)
    return quantized


def _complete_tokenizer_config(folder: Path, tokenizer: PreTrainedTokenizerBase, end_token: int | None) -> None:
    """Put into tokenizer_config.json what llama.cpp looks for only there: the special tokens, and the end token."""
    file = folder / TOKENIZER_CONFIG
    settings = read_json(file) if file.exists() else {}
    settings.setdefault("added_tokens_decoder", added_tokens_of(tokenizer))
    template_writes_eos = "eos_token" in str(tokenizer.chat_template)
    if end_token not in (None, tokenizer.eos_token_id) and not template_writes_eos:
        settings["eos_token"] = tokenizer.convert_ids_to_tokens(end_token)
    file.write_bytes(json_bytes(settings))
