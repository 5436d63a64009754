"""The two halves of an unedited Hugging Face model: tokens to hidden states, and hidden states to logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from treadle.internals.transformers import using_attention
from treadle.model.attention.interface import IMPLEMENTATION, Attend
from treadle.model.recurrent.operations import install
from treadle.model.replacing import Change, changed_forwards
from treadle.model.running import Pass, running
from treadle.model.shape import shape_of

POLICY = "policy"  # the name of the trained language model, in the engine and in checkpoints

Inputs = dict[str, Any]  # the keyword arguments of a model's `forward`


def body_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the language model without its output head, and without any tower for images or sound."""
    body = model.base_model
    while body is model or _has_towers(body) or body.get_output_embeddings():
        inner = body.get_decoder()
        if inner is body:
            inner = getattr(body, "model", body)
        if inner is body or not hasattr(inner, "get_decoder"):
            break
        body = inner
    return body


def layers_of(model: PreTrainedModel) -> nn.ModuleList:
    """Return the language model's list of layers. It is empty if the model has none."""
    lists = [module for module in body_of(model).modules() if isinstance(module, nn.ModuleList)]
    depth = shape_of(model.config).layers
    candidates = [modules for modules in lists if len(modules) == depth] or lists
    if not candidates:
        return nn.ModuleList()
    return max(candidates, key=lambda modules: len(list(modules.modules())))


def padding_position(model: PreTrainedModel) -> int | None:
    """Return the position id that RoBERTa and its kin give a pad token. A text's positions begin after it."""
    embeddings = getattr(model.base_model, "embeddings", None)
    table = getattr(embeddings, "position_embeddings", None)
    return getattr(table, "padding_idx", None)


def has_weights(module: nn.Module) -> bool:
    """Return whether the module or any module inside it has a parameter."""
    return next(module.parameters(), None) is not None


def has_trained_weights(module: nn.Module) -> bool:
    """Return whether any parameter of the module, or of a module inside it, requires a gradient."""
    return any(weight.requires_grad for weight in module.parameters())


def tower_weights(model: PreTrainedModel) -> set[nn.Parameter]:
    """Return the weights that only images or sound pass through: encoders, and their links to the language model."""
    if not _has_towers(model):
        return set()
    weights = set(model.parameters()) - set(body_of(model).parameters())
    head = model.get_output_embeddings() or getattr(model, "score", None)
    if head:
        weights -= set(head.parameters())
    return weights


@contextmanager
def our_operations(model: PreTrainedModel, forward_pass: Pass) -> Iterator[None]:
    """Inside the block, the model's attention and recurrences go to `forward_pass.attend`. Outside, it is stock."""
    install(type(body_of(model)).__module__)
    with (
        using_attention(model.config.get_text_config(), IMPLEMENTATION),
        changed_forwards(Change.POOLING, forward_pass.pools),
        running(forward_pass),
    ):
        yield


def hidden_states(
    model: PreTrainedModel, tokens: Tensor, positions: Tensor, attend: Attend, images: Inputs | None = None
) -> Tensor:
    """Run one flat row of token ids, or of their embeddings, up to the output head. The result is [tokens, width].

    For a row that has images, `images` holds the inputs that take the place of the tokens.
    """
    inputs: Inputs = {"position_ids": positions[None]}
    if images:
        inputs.update(images)
    elif tokens.is_floating_point():
        inputs["inputs_embeds"] = tokens[None]
    else:
        inputs["input_ids"] = tokens[None]
    with our_operations(model, Pass(attend, positions)):
        result = body_of(model)(**inputs, use_cache=False, treadle_attend=attend)
    return _head_input(model, result)


def stock_hidden_states(model: PreTrainedModel, inputs: Inputs, *, towers: bool = False) -> tuple[Tensor, ModelOutput]:
    """Run one sample by the stock forward pass, and return its hidden states and that pass's whole result."""
    body = model.base_model if towers else body_of(model)
    result = body(**{"use_cache": False, **inputs})
    return _head_input(model, result), result


def logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Return float32 logits, [rows, vocabulary], for a few rows of hidden states."""
    scores = model.get_output_embeddings()(hidden).float()
    cap = shape_of(model.config).logit_cap
    if cap:
        return cap * torch.tanh(scores / cap)
    return scores


def _has_towers(model: PreTrainedModel) -> bool:
    return model.config is not model.config.get_text_config()


def _head_input(model: PreTrainedModel, result: ModelOutput) -> Tensor:
    """Return the last hidden states. Any factor on the logits is applied here, where the tensor is far smaller."""
    hidden = result[0][0]
    scale = shape_of(model.config).logit_scale
    if scale == 1 or hasattr(model, "score"):
        return hidden
    return hidden * scale
