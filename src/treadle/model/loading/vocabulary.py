"""Fitting a model to tokens that it never learned, such as a chat template's on a base model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import require
from treadle.model.backbone import Model
from treadle.model.token_rows import TokenRows

# As a share of the typical distance between a row and the mean row. The chat tokens of SmolLM2-135M lie at about 0.04
# from a token that never occurs, and those of its -Instruct model at 0.2.
_NEAR = 0.1
_BLOCK = 8192  # rows


@dataclass(frozen=True)
class TokenNeeds:
    """What a run's tokenizer and data ask of the model's embedding and output head."""

    vocabulary: int = 0  # they grow to this many rows
    new: tuple[int, ...] = ()  # tokens that are known to be new to the model
    used: tuple[int, ...] = ()  # other special tokens in the data, whose rows may never have been trained


def tables_of(model: Model) -> dict[str, Any]:
    """The input embedding and, where there is one, the output head, by their names in the model."""
    paths = {module: path for path, module in model.named_modules()}
    return {paths[each]: each for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each}


def vocabulary_size(model: Model) -> int:
    return len(model.get_input_embeddings().weight)


@torch.no_grad()
def resize(model: Model, size: int) -> None:
    """Give the tables that many rows. A new row is the mean of the others, so the model's predictions hardly change."""
    before = vocabulary_size(model)
    if size == before:
        return
    require(
        not any(hasattr(table, "base_layer") for table in tables_of(model).values()),
        "The tokenizer has new tokens, and they cannot be added under an adapter that covers the embeddings. "
        "Start from the merged model.",
    )
    model.resize_token_embeddings(size, mean_resizing=False)
    for table in tables_of(model).values():
        for weight in table.parameters():
            # Rounded so that every type holds it exactly: the type in which the weights are loaded changes nothing.
            weight[before:] = weight[:before].float().mean(0).half().bfloat16()


@torch.no_grad()
def untrained(model: Model, ids: Sequence[int]) -> list[int]:
    """Those of the tokens that look as if they never occurred in training.

    Such tokens all get the same updates, so their rows end up next to each other, or at zero, or stay at the mean.
    """
    ids = [each for each in ids if each < vocabulary_size(model)]
    weights = {table.weight for table in tables_of(model).values()} if ids else ()
    return sorted({each for weight in weights for each in _indistinct(weight, ids)})


def _indistinct(weight: Tensor, ids: list[int]) -> list[int]:
    rows, blocks = weight[ids].float(), weight.split(_BLOCK)
    mean = torch.stack([block.float().sum(0) for block in blocks]).sum(0) / len(weight)
    typical = torch.cat([(block.float() - mean).norm(dim=1) for block in blocks]).median()
    nearest = torch.minimum(rows.norm(dim=1), (rows - mean).norm(dim=1))
    for number, block in enumerate(blocks):
        distances = torch.cdist(rows, block.float())
        itself = torch.tensor(ids)[:, None] == number * _BLOCK + torch.arange(len(block))
        itself = itself.to(weight.device)  # a model in memory may be on a GPU already
        nearest = torch.minimum(nearest, distances.masked_fill_(itself, torch.inf).amin(1))
    return [each for each, distance in zip(ids, nearest, strict=True) if distance < _NEAR * typical]


def train_rows(model: Model, ids: Sequence[int]) -> None:
    """Let these tokens' rows train, in a model that LoRA has frozen. `trained_rows` then tells which do."""
    tables = tables_of(model)
    frozen = {path: t for path, t in tables.items() if not (hasattr(t, "base_layer") or t.weight.requires_grad)}
    # A head that trains in another way can learn the tokens already, and peft could not load rows that are tied to it.
    if not ids or list(tables)[-1] not in frozen:
        return
    deltas = {table.weight: nn.Parameter(torch.zeros(len(ids), table.weight.shape[1])) for table in frozen.values()}
    for path, table in frozen.items():
        model.set_submodule(path, TokenRows(table, ids, deltas[table.weight]))
    model.trained_rows = list(ids)


def trained_rows(model: Model) -> list[int]:
    return getattr(model, "trained_rows", [])


def note_untied(model: Model) -> None:
    """Where the embedding and the head have become two tensors, say so in the config, or loading would tie them."""
    if len({table.weight for table in tables_of(model).values()}) > 1:
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
