"""Runs a frozen reward model or classifier over many samples, outside the training loop."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from treadle.data.sample import Example, Sample
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.micro_batcher import MicroBatcher, ObjectiveBatch, value_shape
from treadle.model.loading.source import ModelSource
from treadle.model.objective import TokenBatch
from treadle.model.options import LoraOptions
from treadle.model.preparing.build import Storage, build_model
from treadle.model.preparing.prepare import Preparation, prepare_model

_NAME = "scorer"
_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 8192


def batch_tokens(device: torch.device) -> int:
    """Return how many tokens one forward pass takes, unless a single sample has more."""
    return _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS


class Scorer:
    """Scores samples as training does: nothing is padded, and a decoder computes a shared prefix once."""

    def __init__(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        """Prepare a frozen model for matmuls in `dtype`. With float32, each weight is used in the type that it has."""
        self._device = device
        self._dtype = dtype
        self._value_shape = value_shape(model)
        paths = prepare_model(model, Preparation(device=device, dtype=dtype, compile=False, is_policy=False))
        self._models = {_NAME: LogProbModel(model, paths, device=device)}
        self._batcher = MicroBatcher(self._models, batch_tokens(device), shift=0)

    @classmethod
    def load(cls, source: ModelSource, device: torch.device, dtype: torch.dtype) -> "Scorer":
        """Load a reward model or a classifier onto the device."""
        storage = Storage.of(source, dtype, frozen=True, quantize=None)
        model = build_model(source, LoraOptions(), seed=0, storage=storage, frozen=True)
        return cls(model.to(device).eval(), device, dtype)

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], check_stop: Callable[[], None] = lambda: None) -> Tensor:
        """Return a classifier's logits, [samples, labels], or a reward model's scores, [samples], on the CPU.

        Each sample must have one scored token, as those of `whole_text` have.
        """
        batch = TokenBatch.of([Example(id=0, samples=tuple(samples))])
        outputs = []
        for micro in self._batcher.split(ObjectiveBatch(batch, {_NAME: None}, counted=False)):
            check_stop()
            with torch.autocast(self._device.type, dtype=self._dtype, enabled=self._dtype != torch.float32):
                output = self._batcher.forward(self._models, micro)
            if output.outputs is not None:  # A forest's scores all come with its last chunk.
                outputs.append(output.outputs)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # The copies to the host have only been queued.

        values = torch.full((len(samples), *self._value_shape), math.nan)
        for scores in outputs:
            values[scores.index] = scores.values
        return values
