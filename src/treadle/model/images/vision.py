"""Turns a flat row with image tokens into the language model's inputs, running the tower once for each image.

No family is named here. The stock model runs on one image until it calls its language model, and what it passes there
is what that image contributes to the row.
"""

import inspect
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.data.images.keys import Ints, images_in, rest_of_run, split_ids
from treadle.data.images.reader import ImageReader
from treadle.engine.hardware import upload
from treadle.model.backbone import Model, body_of

_DEEP, _DEEP_PLACES = "deepstack_visual_embeds", "visual_pos_masks"  # features that are added after the first layers


class _Reached(Exception):
    """The stock forward pass has come as far as its language model."""


@dataclass
class Vision:
    """A model's way with images. `probe.py` finds out whether it `packs`, and whether it is `bidirectional`."""

    model: Model
    images: ImageReader
    packs: bool = True  # otherwise a sample takes the stock forward pass
    bidirectional: bool = False  # whether an image's tokens also see those that follow in that image
    why_not: str = ""
    _drifts: dict[tuple[int, int], Ints] = field(default_factory=dict)  # by the image's size

    def inputs(self, tokens: Ints, kept: dict[int, list[Tensor]] | None = None) -> dict[str, Any]:
        """The language model's keywords in place of `input_ids`. `kept` has images' features, and gains the others."""
        model, kept = self.model, {} if kept is None else kept
        places, keys, numbers = split_ids(tokens)
        tensor = partial(upload, device=model.device)
        embedded = model.get_input_embeddings()(tensor(np.maximum(tokens, 0)))
        if not len(places):
            return {"inputs_embeds": embedded[None]}
        distinct = list(dict.fromkeys(keys.tolist()))
        kept.update({key: self._features(key) for key in distinct if key not in kept})
        starts = dict(zip(distinct, np.cumsum([0] + [len(kept[key][0]) for key in distinct]), strict=False))
        rows = tensor(np.array([starts[key] for key in keys.tolist()]) + numbers)
        first, *deep = (torch.cat(level).index_select(0, rows) for level in zip(*map(kept.get, distinct), strict=True))
        inputs = {"inputs_embeds": embedded.index_copy(0, tensor(places), first.to(embedded.dtype))[None]}
        return inputs | ({_DEEP: deep, _DEEP_PLACES: tensor(tokens < 0)[None]} if deep else {})

    def _features(self, key: int) -> list[Tensor]:
        def stop(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
            passed.update(kwargs)
            raise _Reached

        passed: dict[str, Any] = {}
        inputs = self._on_device(self.images.inputs(key))
        with body_of(self.model).register_forward_pre_hook(stop, with_kwargs=True, prepend=True), suppress(_Reached):
            self.model.base_model(**inputs, use_cache=False)
        return [passed["inputs_embeds"][inputs["input_ids"] == self.images.token], *(passed.get(_DEEP) or ())]

    @property
    def has_axes(self) -> bool:
        """Whether a position has several axes, as Qwen's time, height and width."""
        return hasattr(self.model.base_model, "get_rope_index")

    def positions(self, tokens: Ints, depths: Ints, until: Ints | None = None) -> Ints:
        """[axes, tokens], for a forest's whole row, or without `until` for one sequence from its start."""
        places, keys, numbers = split_ids(tokens)
        own, steps = np.zeros((2, 3, len(tokens) + 1), np.int64)
        for key in set(keys.tolist()):
            drift, at, number = self._drift(key), places[keys == key], numbers[keys == key]
            own[:, at] = drift[:, number]
            last = at[number == drift.shape[1] - 2]  # all that descends from an image is shifted by its last column
            np.add.at(steps.T, last + 1, drift[:, -1])
            np.subtract.at(steps.T, np.full_like(last, -1) if until is None else until[last], drift[:, -1])
        return depths + (own + steps.cumsum(1))[:, :-1]

    def _drift(self, key: int) -> Ints:
        """How far the model's positions are from a plain count: at each of the image's tokens, and then after it."""
        size = self.images.store.size_of(key)
        if size not in self._drifts:
            inputs, function = self.images.layout(size).inputs, self.model.base_model.get_rope_index
            taken = inputs.keys() & inspect.signature(function).parameters.keys()
            positions = function(**{name: inputs[name] for name in taken})[0][:, 0].numpy()
            drift, held = positions - np.arange(positions.shape[1]), inputs["input_ids"][0].numpy() == self.images.token
            after = np.full((len(drift), 1), positions.max() + 1 - positions.shape[1])
            self._drifts[size] = np.concatenate([drift[:, held], after], axis=1)
        return self._drifts[size]

    def lookahead(self, tokens: Ints) -> Ints | None:
        """For each token, how many later ones it sees. None where attention is causal."""
        return rest_of_run(tokens) if self.bidirectional and (tokens < 0).any() else None

    def stock_inputs(self, tokens: Ints) -> dict[str, Any]:
        """The whole stock model's inputs for one sample."""
        ids = torch.tensor(np.where(tokens < 0, self.images.token, tokens))[None]
        pictures = [self.images.store.picture(key) for key in images_in(tokens)]
        inputs = self.images.process(pictures) if pictures else {}
        types = {name: torch.tensor(tokens < 0).long()[None] for name in inputs if name.endswith("token_type_ids")}
        return self._on_device(inputs | types | {"input_ids": ids})

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        kept = {name: each for name, each in inputs.items() if isinstance(each, Tensor) and name != "attention_mask"}
        table = self.model.get_input_embeddings().weight
        uploaded = {name: upload(tensor, table.device) for name, tensor in kept.items()}
        return {name: t.to(table.dtype) if t.is_floating_point() else t for name, t in uploaded.items()}
