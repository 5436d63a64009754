"""The two halves of an unedited Hugging Face model: tokens to hidden states, and hidden states to logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.internals.transformers import using_attention
from treadle.model.attention.interface import IMPLEMENTATION, Attend
from treadle.model.recurrent.operations import install
from treadle.model.running import Pass, running
from treadle.model.shape import shape_of

# A `transformers` model. LoRA layers are injected in place, so it is never a peft wrapper.
Model = Any
POLICY = "policy"  # the name of the trained language model, in the engine and in checkpoints


def body_of(model: Model) -> Model:
    """The language model without its output head, and without any tower for images or sound."""
    body = model.base_model
    while body is model or body.config is not body.config.get_text_config() or body.get_output_embeddings():
        inner = body.get_decoder()
        inner = getattr(body, "model", body) if inner is body else inner
        if inner is body or not hasattr(inner, "get_decoder"):
            break
        body = inner
    return body


def tower_weights(model: Model) -> set[nn.Parameter]:
    """The weights that only images or sound pass through: encoders, and what joins them to the language model."""
    if model.config is model.config.get_text_config():
        return set()
    head = model.get_output_embeddings() or getattr(model, "score", None)
    return set(model.parameters()) - set(body_of(model).parameters()) - set(head.parameters() if head else ())


@contextmanager
def our_operations(model: Model, forward: Pass) -> Iterator[None]:
    """Inside the block, attention and recurrences go to `forward.attend`. Outside, it is the stock model."""
    config = model.config.get_text_config()
    install(type(body_of(model)).__module__)
    with using_attention(config, IMPLEMENTATION), running(forward):
        yield


def hidden_states(
    model: Model, tokens: Tensor, positions: Tensor, attend: Attend, images: dict[str, Any] | None = None
) -> Tensor:
    """Run one flat row of token ids, or of their embeddings, up to the output head: [tokens, width].

    `images` are the language model's keywords for a row that has some.
    """
    inputs = images or {"inputs_embeds" if tokens.is_floating_point() else "input_ids": tokens[None]}
    with our_operations(model, Pass(attend, positions)):
        output = body_of(model)(**{"position_ids": positions[None], **inputs}, use_cache=False, treadle_attend=attend)
    return _scaled(model, output[0][0])


def stock_hidden_states(model: Model, inputs: dict[str, Any], *, towers: bool = False) -> tuple[Tensor, Any]:
    """The same for one sample by the stock forward pass, and that pass's whole result."""
    result = (model.base_model if towers else body_of(model))(**{"use_cache": False, **inputs})
    return _scaled(model, result[0][0]), result


def _scaled(model: Model, hidden: Tensor) -> Tensor:
    """A factor on the logits goes on the head's input, which is far smaller."""
    scale = shape_of(model.config).logit_scale
    return hidden * scale if scale != 1 and not hasattr(model, "score") else hidden


def layers_of(model: Model) -> nn.ModuleList:
    """The language model's list of layers. It is empty where there is none."""
    lists = [each for each in body_of(model).modules() if isinstance(each, nn.ModuleList)]
    depth = shape_of(model.config).layers
    whole = [each for each in lists if len(each) == depth] or lists
    return max(whole, key=lambda each: len(list(each.modules())), default=nn.ModuleList())


def logits(model: Model, hidden: Tensor) -> Tensor:
    """Float32 logits, [rows, vocabulary], for a few rows of hidden states."""
    scores = model.get_output_embeddings()(hidden).float()
    cap = shape_of(model.config).logit_cap
    return cap * torch.tanh(scores / cap) if cap else scores
