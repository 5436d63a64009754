"""Fits a model to tokens that it never learned, such as those of a chat template on a base model.

A *table* is the input embedding or the output head. Each has one row for each token.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.errors import require
from treadle.model.token_rows import TokenRows

# A row counts as untrained if it is nearer than this to another, as a share of the median distance between a row and
# the mean row. The chat tokens of SmolLM2-135M lie at about 0.04 from a token that never occurs, and those of its
# -Instruct model at 0.2.
_UNTRAINED_DISTANCE = 0.1
_BLOCK_ROWS = 8192  # A table is widened to float32 this many rows at a time.


@dataclass(frozen=True)
class TokenNeeds:
    """What a run's tokenizer and data ask of the model's embedding and output head."""

    vocabulary: int = 0  # The tables grow to this many rows.
    new: tuple[int, ...] = ()  # tokens that are known to be new to the model
    used: tuple[int, ...] = ()  # other special tokens in the data, whose rows may never have been trained


def tables_of(model: PreTrainedModel) -> dict[str, nn.Embedding | nn.Linear]:
    """Return the input embedding and then the output head, if there is one, by their paths in the model."""
    paths = {module: path for path, module in model.named_modules()}
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return {paths[table]: table for table in tables if table is not None}


def vocabulary_size(model: PreTrainedModel) -> int:
    return len(model.get_input_embeddings().weight)


@torch.no_grad()
def resize(model: PreTrainedModel, size: int) -> None:
    """Give the tables `size` rows. A new row is the mean of the others, so the model's predictions hardly change."""
    old_size = vocabulary_size(model)
    if size == old_size:
        return
    require(
        not any(_has_adapter(table) for table in tables_of(model).values()),
        "The tokenizer has new tokens, and they cannot be added under an adapter that covers the embeddings. "
        "Start from the merged model.",
    )
    model.resize_token_embeddings(size, mean_resizing=False)
    for table in tables_of(model).values():
        for weight in table.parameters():
            mean = weight[:old_size].float().mean(dim=0)
            # Every type holds a value that is rounded like this, so the type of the loaded weights changes nothing.
            weight[old_size:] = mean.half().bfloat16()


@torch.no_grad()
def untrained_tokens(model: PreTrainedModel, ids: Sequence[int]) -> list[int]:
    """Return those of the tokens `ids` that look as if they never occurred in the model's training.

    Such tokens all get the same updates, so their rows end up next to each other, or at zero, or stay at the mean.
    """
    known_ids = [token for token in ids if token < vocabulary_size(model)]
    if not known_ids:
        return []
    found: set[int] = set()
    for weight in _distinct_weights(model):
        found.update(_untrained_in(weight, known_ids))
    return sorted(found)


def _untrained_in(table: Tensor, ids: list[int]) -> list[int]:
    blocks = table.split(_BLOCK_ROWS)
    block_sums = [block.float().sum(dim=0) for block in blocks]
    mean = torch.stack(block_sums).sum(dim=0) / len(table)
    distances_to_mean = [(block.float() - mean).norm(dim=1) for block in blocks]
    typical_distance = torch.cat(distances_to_mean).median()

    # For each of the rows, find the distance to zero, to the mean or to another row, whichever is nearest.
    rows = table[ids].float()
    nearest = torch.minimum(rows.norm(dim=1), (rows - mean).norm(dim=1))
    for number, block in enumerate(blocks):
        block_ids = number * _BLOCK_ROWS + torch.arange(len(block))
        is_own_row = torch.tensor(ids)[:, None] == block_ids
        distances = torch.cdist(rows, block.float())  # [ids, rows of the block]
        distances.masked_fill_(is_own_row.to(table.device), torch.inf)  # A model in memory may be on a GPU already.
        nearest = torch.minimum(nearest, distances.amin(dim=1))
    limit = _UNTRAINED_DISTANCE * typical_distance
    return [token for token, distance in zip(ids, nearest, strict=True) if distance < limit]


def train_rows(model: PreTrainedModel, ids: Sequence[int], *, beside_whole_head: bool = False) -> None:
    """Let the rows of these tokens train, in a model whose tables LoRA has frozen.

    With `beside_whole_head`, the embedding's rows train even if all of an untied head does.
    """
    tables = tables_of(model)
    frozen = {path: table for path, table in tables.items() if not (_has_adapter(table) or table.weight.requires_grad)}
    last_path = list(tables)[-1]
    has_whole_head = beside_whole_head and tables[last_path].weight.requires_grad
    # A head that trains in another way can learn the tokens already, and peft could not load rows that are tied to it.
    if not ids or not frozen or not (last_path in frozen or has_whole_head):
        return
    deltas: dict[Tensor, nn.Parameter] = {}
    for path, table in frozen.items():
        if table.weight not in deltas:  # Tied tables share one delta.
            deltas[table.weight] = nn.Parameter(torch.zeros(len(ids), table.weight.shape[1]))
        model.set_submodule(path, TokenRows(table, ids, deltas[table.weight]))
    model.trained_rows = list(ids)


def trained_rows(model: PreTrainedModel) -> list[int]:
    """Return the tokens whose rows `train_rows` has made trainable."""
    return getattr(model, "trained_rows", [])


def record_if_untied(model: PreTrainedModel) -> None:
    """If the embedding and the head have become two tensors, say so in the config, or loading would tie them again."""
    if len(_distinct_weights(model)) > 1:
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


def _distinct_weights(model: PreTrainedModel) -> set[Tensor]:
    return {table.weight for table in tables_of(model).values()}


def _has_adapter(table: nn.Module) -> bool:
    return hasattr(table, "base_layer")
