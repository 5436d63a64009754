"""Leaves the weights of experts in their files while a model is loaded.

A checkpoint stores each expert apart, and transformers joins a layer's experts into one stacked tensor as it loads.
That would bring every expert into memory, where the model's other weights stay memory-mapped.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

from torch import Tensor
from transformers.core_model_loading import WeightConverter

from treadle.model.loading.deferred import deferred_like, release


@contextmanager
def deferring_stacks() -> Iterator[None]:
    """Inside the block, a model that is loaded in its stored type gets deferred weights for its stacked experts."""
    stock_convert = WeightConverter.convert

    def convert(converter: WeightConverter, name: str, **settings: Any) -> dict[str, Tensor]:
        if settings.get("hf_quantizer") is not None or ".experts." not in name:
            return stock_convert(converter, name, **settings)
        stored: dict[str, list[Tensor]] = converter.materialize_tensors()  # These are still memory-mapped.

        def stacked(device: str) -> dict[str, Tensor]:
            converter.collected_tensors = {key: _moved(parts, device) for key, parts in stored.items()}
            results = stock_convert(converter, name, **settings)
            return {key: _only_tensor(result) for key, result in results.items()}

        def read(key: str) -> Tensor:
            stack = stacked("cpu")[key]
            for part in chain.from_iterable(stored.values()):
                release(part)
            return stack

        outlines = stacked("meta")
        if any(outline.ndim != 3 for outline in outlines.values()):
            return stacked("cpu")
        return {key: deferred_like(like, partial(read, key), requires_grad=True) for key, like in outlines.items()}

    with patch.object(WeightConverter, "convert", convert):
        yield


def _moved(tensors: list[Tensor], device: str) -> list[Tensor]:
    return [tensor.to(device) for tensor in tensors]


def _only_tensor(result: Tensor | list[Tensor]) -> Tensor:
    return result[0] if isinstance(result, list) else result
