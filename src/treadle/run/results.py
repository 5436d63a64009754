"""Writes what a run leaves for use: the merged model and the adapter, each with its model card."""

from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.checkpoint.format import Checkpoint
from treadle.checkpoint.restore import base_of, original_of
from treadle.inference.stops import stop_tokens
from treadle.model.options import Dtype
from treadle.model.weights.export import export_adapter, export_model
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
        stop_tokens=stop_tokens(model, tokenizer),
        original=original_of(checkpoint),
        card=model_card(checkpoint),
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
        stop_tokens=stop_tokens(model, tokenizer),
        card=model_card(checkpoint, adapter=True),
    )
