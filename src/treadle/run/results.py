"""What a run leaves for use: the merged model and the adapter, each with its card."""

from pathlib import Path
from typing import Any

from treadle.checkpoint.format import Checkpoint
from treadle.checkpoint.restore import base_of, original_of
from treadle.inference.stops import stop_tokens
from treadle.model.backbone import Model
from treadle.model.options import Dtype
from treadle.model.weights.export import export_adapter, export_model
from treadle.run.model_card import model_card


def write_model(model: Model, tokenizer: Any, checkpoint: Checkpoint, to: Path, dtype: Dtype) -> None:
    """`model` has the checkpoint's weights."""
    stops = stop_tokens(model, tokenizer)
    export_model(
        model, tokenizer, to, dtype, stop_tokens=stops, original=original_of(checkpoint), card=model_card(checkpoint)
    )


def write_adapter(model: Model, tokenizer: Any, checkpoint: Checkpoint, to: Path, dtype: Dtype) -> None:
    stops, card = stop_tokens(model, tokenizer), model_card(checkpoint, adapter=True)
    export_adapter(model, tokenizer, to, dtype, base=base_of(checkpoint), stop_tokens=stops, card=card)
