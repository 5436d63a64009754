"""Turns a model's folder into a GGUF file with llama.cpp's own tools, and checks the file in llama.cpp's server."""

import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import httpx
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.commands.export.llama_cpp import LlamaCpp
from treadle.data.formats.chat import prompt_tokens
from treadle.errors import TreadleError
from treadle.inference.stops import stop_tokens
from treadle.model.loading.source import find_model

logger = logging.getLogger(__name__)

_CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")  # The other types need the quantiser too.
_QUESTION = "In one sentence: what does 12 + 30 come to, and why?"
_COMPARED_TOKENS = 32
# These bound the mean difference of the log-probs. Rounding stays well below, and a wrong tensor or setting far above.
_LARGEST_GAPS = {"f32": 0.02, "f16": 0.05, "bf16": 0.1, "q8_0": 0.2}
_LARGEST_GAP_OF_OTHER_TYPES = 1.0


def write_gguf(tools: LlamaCpp, model: Path, to: Path, kind: str) -> None:
    """Write the file `to` in the type `kind`, and a Modelfile for Ollama beside it.

    `model` is a scratch folder that holds the model. A file that fails its check is not kept.
    """
    kind = kind.lower()
    source = find_model(str(model))
    file = _convert(tools, model, kind)
    tokenizer = source.tokenizer()
    stock = source.load(None)
    stops = stop_tokens(stock, tokenizer)
    with tools.serving(file) as server:
        prompt = _checked_prompt(server, tokenizer)
        if stops:
            _check_stop_token(server, tokenizer, prompt, stops[0])
        gap = _logprob_gap(server, stock, prompt)
    largest_gap = _LARGEST_GAPS.get(kind, _LARGEST_GAP_OF_OTHER_TYPES)
    if gap > largest_gap:
        raise TreadleError(
            f"In llama.cpp, the {kind} file's log-probs differ from the model's by {gap:.2f} on average, and at most "
            f"{largest_gap} is expected. It was not kept. Try a type with more bits, or a newer llama.cpp."
        )
    shutil.move(file, to)
    _write_modelfile(to, stop_strings=[tokenizer.decode([token]) for token in stops])
    logger.info(
        "In llama.cpp, the file gives the model's tokens and stop token, and its log-probs within %.3f on average.", gap
    )


def _convert(tools: LlamaCpp, model: Path, kind: str) -> Path:
    converted = model / "converted.gguf"
    if kind in _CONVERTER_TYPES:
        tools.convert(model, converted, kind)
        return converted
    quantized = model / "quantized.gguf"
    tools.convert(model, converted, "bf16")
    tools.quantize(converted, quantized, kind)
    return quantized


def _write_modelfile(gguf: Path, *, stop_strings: Sequence[str]) -> None:
    lines = [f"FROM ./{gguf.name}"]
    lines += [f"PARAMETER stop {json.dumps(text)}" for text in stop_strings]
    modelfile = gguf.with_name("Modelfile")
    if modelfile.exists():  # That one belongs to another model.
        modelfile = gguf.with_suffix(".Modelfile")
    modelfile.write_text("\n".join(lines) + "\n")


def _checked_prompt(server: httpx.Client, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the tokens of a question, and raise if llama.cpp's chat template and tokenizer give other ones."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": _QUESTION}]
        ours = prompt_tokens(tokenizer, chat)
        text = _post(server, "/apply-template", messages=chat)["prompt"]
    else:
        ours = prompt_tokens(tokenizer, _QUESTION)
        text = _QUESTION
    theirs = _post(server, "/tokenize", content=text, add_special=True)["tokens"]
    if ours != theirs:
        raise TreadleError(f"llama.cpp turns a chat into the tokens {theirs}, and the model's tokenizer into {ours}.")
    return ours


def _check_stop_token(server: httpx.Client, tokenizer: PreTrainedTokenizerBase, prompt: list[int], token: int) -> None:
    """Force the server to sample a stop token, and raise if it goes on generating."""
    answer = _post(server, "/completion", prompt=prompt, n_predict=2, temperature=0, logit_bias=[[token, 1000]])
    if answer.get("stop_type", "eos") != "eos":
        raise TreadleError(
            f"llama.cpp does not stop at {tokenizer.decode([token])}, with which the model ends a reply."
        )


def _logprob_gap(server: httpx.Client, model: PreTrainedModel, prompt: list[int]) -> float:
    """Return the mean difference between the server's log-probs and the model's, on the server's greedy reply."""
    answer = _post(server, "/completion", prompt=prompt, n_predict=_COMPARED_TOKENS, temperature=0, n_probs=1)
    reply = [entry["id"] for entry in answer["completion_probabilities"]]
    theirs = torch.tensor([entry["logprob"] for entry in answer["completion_probabilities"]])
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt + reply[:-1]])).logits[0]
    logprobs = logits[len(prompt) - 1 :].float().log_softmax(dim=-1)  # [reply tokens, vocabulary]
    ours = logprobs[range(len(reply)), reply]
    return float((ours - theirs).abs().mean())


def _post(server: httpx.Client, route: str, **body: Any) -> Any:
    answer = server.post(route, json=body)
    if not answer.is_success:
        raise TreadleError(f"llama-server refuses {route} for the converted file: {answer.text[:300]}")
    return answer.json()
