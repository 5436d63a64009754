"""One micro-batch on its way through an encoder: from its samples' tokens to their logits."""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from treadle.batching.forest import Ints
from treadle.engine.hardware import upload
from treadle.model.attention.encoder import EncoderAttention
from treadle.model.backbone import Inputs, our_operations, padding_position
from treadle.model.forward.micro_batch import MicroBatch
from treadle.model.forward.paths import ModelPaths
from treadle.model.forward.pooling import Pool, Pooling
from treadle.model.running import Pass


class EncoderPass:
    """Runs an encoder on a forest of whole samples, which share no prefix and lie end to end in its row."""

    def __init__(self, model: PreTrainedModel, paths: ModelPaths, micro: MicroBatch, device: torch.device) -> None:
        self._model = model
        self._paths = paths
        self._micro = micro
        self._device = device
        self._forest = micro.chunk.forest
        self._starts = np.flatnonzero(self._forest.positions == 0)
        self._lengths = self._forest.subtree_end[self._starts] - self._starts
        self._token_types = self._token_types_of_row()

    def logits(self) -> Tensor:
        """Return for each of the forest's outputs the logits of its sample, as [outputs, labels]."""
        pooling = self._paths.capabilities.pooling
        by_sample = self._packed(pooling) if pooling else self._on_stock_path()
        sample_of_output = np.searchsorted(self._starts, self._forest.logits_indices, side="right") - 1
        return by_sample.index_select(0, self._upload(sample_of_output))

    def _packed(self, pooling: Pooling) -> Tensor:
        whole_row = np.arange(len(self._forest))[None]
        positions = self._upload(self._position_ids())
        pool = Pool(pooling, starts=self._upload(self._starts), lengths=self._upload(self._lengths))
        attention = EncoderAttention(self._forest, self._paths.flex)
        forward_pass = Pass(attention, positions, pools={pooling.module_in(self._model): pool})
        with our_operations(self._model, forward_pass):
            return self._model(**self._inputs_at(whole_row), position_ids=positions[None]).logits

    def _on_stock_path(self) -> Tensor:
        """Run the samples of each length together, and then fillers until the other ranks have finished."""
        logits = []
        for length in np.unique(self._lengths):
            starts = self._starts[self._lengths == length]
            places = starts[:, None] + np.arange(length)
            logits.append(self._model(**self._inputs_at(places)).logits)
        while len(logits) < self._micro.stock_passes:
            first_token = np.zeros((1, 1), np.int64)
            logits.append(self._model(**self._inputs_at(first_token)).logits[:0])
        order_of_passes = np.argsort(self._lengths, kind="stable")
        return torch.cat(logits).index_select(0, self._upload(np.argsort(order_of_passes)))

    def _inputs_at(self, places: Ints) -> Inputs:
        """Return the model's inputs for a batch whose tokens lie at these places of the row."""
        inputs = {"input_ids": self._upload(self._forest.tokens[places])}
        if self._token_types is not None:
            inputs["token_type_ids"] = self._upload(self._token_types[places])
        return inputs

    def _token_types_of_row(self) -> Ints | None:
        """Return each token's type, which says to which text of a pair it belongs, or None if no sample has types."""
        if self._micro.chunk.filler:
            return None
        all_samples = self._micro.batch.samples
        first_outputs = np.searchsorted(self._forest.logits_indices, self._starts)
        samples = [all_samples[number] for number in self._forest.samples[first_outputs]]
        if all(sample.token_types is None for sample in samples):
            return None
        types = np.zeros(len(self._forest), np.int64)
        for sample, start, length in zip(samples, self._starts, self._lengths, strict=True):
            if sample.token_types is not None:
                types[start : start + length] = sample.token_types[:length]
        return types

    def _position_ids(self) -> Ints:
        """Number each sample's tokens as the model would. RoBERTa counts on from its pad token's id, and skips pads."""
        padding = padding_position(self._model)
        if padding is None:
            return self._forest.positions
        is_text = self._forest.tokens != padding
        counts = np.cumsum(is_text)
        before_sample = counts[self._starts] - is_text[self._starts]
        counts_in_sample = counts - np.repeat(before_sample, self._lengths)
        return np.where(is_text, padding + counts_in_sample, padding)

    def _upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)
