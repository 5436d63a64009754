"""Writes what a run leaves for use: the merged model and the adapter, each with its model card."""

from collections.abc import Sequence
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.checkpoint.blueprint import base_of
from treadle.checkpoint.format import Checkpoint
from treadle.checkpoint.history import history_of
from treadle.checkpoint.original import original_of
from treadle.inference.stops import exported_stop_tokens
from treadle.model.options import Dtype
from treadle.model.weights.export import export_adapter, export_model
from treadle.model.weights.records import records_of
from treadle.run.model_card import model_card


def write_model(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, checkpoint: Checkpoint, to: Path, dtype: Dtype
) -> None:
    """Export a run's model with any LoRA merged. `model` must hold the checkpoint's weights."""
    export_model(
        model,
        tokenizer,
        to,
        dtype,
        stop_tokens=_stop_tokens(model, tokenizer, checkpoint),
        original=original_of(checkpoint),
        card=model_card(checkpoint),
        records=records_of(model, history_of(checkpoint)),
    )


def write_adapter(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, checkpoint: Checkpoint, to: Path, dtype: Dtype
) -> None:
    """Export a run's LoRA adapter. `model` must hold the checkpoint's weights."""
    export_adapter(
        model,
        tokenizer,
        to,
        dtype,
        base=base_of(checkpoint),
        stop_tokens=_stop_tokens(model, tokenizer, checkpoint),
        card=model_card(checkpoint, adapter=True),
        records=records_of(model, history_of(checkpoint), adapter=True),
    )


def _stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, checkpoint: Checkpoint) -> Sequence[int]:
    trained_on_chats = checkpoint.record["identity"]["task"] != "pretrain"
    document_end = checkpoint.record["pinned"].get("document_end")
    return exported_stop_tokens(model, tokenizer, chats=trained_on_chats, document_end=document_end)
