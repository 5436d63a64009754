"""Writes the trainer's weights as folders that a server can read: Hugging Face checkpoints, and peft adapters."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.engine.narrowing import narrowed
from treadle.errors import require
from treadle.model.loading.deferred import deferred_like, value_of
from treadle.model.loading.lora import ADAPTER_NAME, is_lora_layer, lora_layers
from treadle.model.weights.adapter import adapter_contents
from treadle.model.weights.folder import contents_of, write_folder
from treadle.model.weights.merge import base_view, merged_view
from treadle.model.weights.rounding import StochasticRounding
from treadle.model.weights.weightless import NamedTensor, empty_weights, fill_weights

_LORA_MATRICES = (f".lora_A.{ADAPTER_NAME}.weight", f".lora_B.{ADAPTER_NAME}.weight")


class WeightFiles:
    """Collects the trainer's weights in a weightless copy of the policy, and writes them in folders under `folder`."""

    def __init__(self, weightless: PreTrainedModel, folder: Path) -> None:
        self._model = weightless.cpu()
        self._folder = folder.absolute()
        tied = getattr(weightless.config, "tie_word_embeddings", False)
        tables = (weightless.get_input_embeddings(), weightless.get_output_embeddings())
        require(
            not (tied and any(is_lora_layer(table) for table in tables)),
            "A server keeps this model's embeddings and output head as one tensor, so it cannot take LoRA on either. "
            "Leave them out of --lora.targets.",
        )
        self.clear()  # A killed run may have left files here.

    def servable_adapter_rank(self) -> int | None:
        """Return the LoRA rank if a server can apply the adapter itself, and otherwise None.

        A server applies only plain LoRA, and only on the linear layers below the output head.
        """
        layers = lora_layers(self._model).values()
        if not layers or is_lora_layer(self._model.get_output_embeddings()):
            return None
        if not all(isinstance(layer.base_layer, nn.Linear) for layer in layers):
            return None
        trained = [name for name, weight in self._model.named_parameters() if weight.requires_grad]
        if not all(name.endswith(_LORA_MATRICES) for name in trained):
            return None
        return max(layer.r[ADAPTER_NAME] for layer in layers)

    def receive(self, weights: Iterable[NamedTensor]) -> None:
        """Keep these weights in host memory, for the folders that are written next."""
        fill_weights(self._model, ((name, weight.cpu()) for name, weight in weights))

    def write_merged_model(self, name: str, dtype: torch.dtype) -> Path:
        """Write the whole model with any adapter merged, and return its folder."""
        return self._write_model(merged_view(self._model, StochasticRounding(dtype)), name, dtype)

    def write_base_model(self, name: str, dtype: torch.dtype) -> Path:
        """Write the model without its adapter, and return its folder. The frozen weights are then freed."""
        view = base_view(self._model)
        empty_weights(weight for weight in self._model.parameters() if not weight.requires_grad)
        return self._write_model(view, name, dtype)

    def write_adapter(self, name: str) -> Path:
        """Write LoRA's matrices, and return their folder."""
        base = (self._model.config.name_or_path, None)
        write_folder(self._folder / name, adapter_contents(self._model, torch.float32, base=base, matrices_only=True))
        return self._folder / name

    def clear(self, keep: Path | None = None) -> None:
        """Delete the folders that have been written, except `keep`."""
        for folder in list(self._folder.glob("*")):
            if folder != keep:
                shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # The parent is not empty, or was never made.
            self._folder.rmdir()

    def _write_model(self, view: PreTrainedModel, name: str, dtype: torch.dtype) -> Path:
        def type_of(tensor: Tensor) -> torch.dtype:
            # A server keeps some vectors in float32, whatever type it runs in.
            return dtype if tensor.ndim > 1 else tensor.dtype

        head = view.get_output_embeddings()
        table = view.get_input_embeddings().weight
        if head.weight is table:
            # A server may hold a head of its own, so a tied head is written under its own name too.
            head.weight = deferred_like(table, partial(value_of, table), requires_grad=False)
        # What is still in float32 here is rounded as the trainer's own 16-bit matmuls round it.
        write_folder(self._folder / name, contents_of(view, dtype, type_of, cast=narrowed))
        return self._folder / name
