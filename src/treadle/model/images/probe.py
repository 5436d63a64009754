"""Finds how a model takes images: on a tiny model with its real processor, a forest must give the stock log-probs."""

import io
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from treadle import fallbacks
from treadle.batching.planner import paths_of, plan
from treadle.data.images.keys import mark_of
from treadle.data.images.reader import ImageReader, images_of
from treadle.data.images.store import ImageStore
from treadle.data.sample import Example, Sample
from treadle.engine.hardware import full_precision
from treadle.model.backbone import Model
from treadle.model.capabilities import ALL, NONE
from treadle.model.checking import FLOAT32_MODEL, Results, agrees, objection
from treadle.model.forward.logprob_model import CarriedState, LogProbModel, MicroBatch
from treadle.model.images.vision import Vision
from treadle.model.objective import TokenBatch
from treadle.model.probing.tiny_model import quietly, tiny_model

PATH = "Packing images"
_VERDICTS: dict[tuple[object, ...], dict[str, Any]] = {}


def vision_of(model: Model, tokenizer: Any) -> Vision | None:
    """None unless the tokenizer takes images. The model needs no weights."""
    if (images := images_of(tokenizer)) is None:
        return None
    key = (type(model), model.config.to_json_string(), images.settings)
    if key not in _VERDICTS:
        with warnings.catch_warnings(action="ignore"), quietly(), full_precision(), fallbacks.unnoticed():
            _VERDICTS[key] = _verdict(model, images)
    vision = Vision(model, images, **_VERDICTS[key])
    if not vision.packs:
        fallbacks.fell_back(PATH, f"{type(model).__name__} takes images one sample at a time: {vision.why_not}")
    return vision


@torch.no_grad()
def _verdict(model: Model, images: ImageReader) -> dict[str, Any]:
    own = ImageReader(lambda: images.processor, [], ImageStore(), {})
    matching: dict[str, Any] = {}

    def trial() -> bool:
        vision = Vision(tiny_model(model, towers=True), own)
        samples = _samples(own)
        stock = Results.of_logprobs(_logprobs(replace(vision, packs=False), samples))
        for bidirectional in (False, True):
            found = Results.of_logprobs(_logprobs(replace(vision, bidirectional=bidirectional), samples))
            if agrees(stock, found, FLOAT32_MODEL):
                matching["bidirectional"] = bidirectional
                return True
        return False

    with torch.autocast("cpu", enabled=False):
        differs = "a packed batch gives other results than its stock forward pass"
        reason = objection(trial, differs, "its check does not run")
    return {"packs": False, "why_not": reason} if reason else matching


def _samples(images: ImageReader) -> tuple[Sample, ...]:
    """Two branches after a shared image, one of which has a second image. They are narrow, and so have few tiles."""
    random, marks = np.random.default_rng(0), []
    for shape in ((56, 224, 3), (224, 56, 3)):
        Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)).save(file := io.BytesIO(), "PNG")
        marks.append(mark_of(images.store.add(file.getvalue(), "the probe").key))
    texts = (f"Look {marks[0]} one two", f"Look {marks[0]} and {marks[1]} three four")
    rows = (np.array(images.ids(text, images.processor.tokenizer.encode)) for text in texts)
    return tuple(Sample(row, np.arange(len(row)) >= len(row) - 2) for row in rows)


def _logprobs(vision: Vision, samples: tuple[Sample, ...]) -> Tensor:
    module = LogProbModel(vision.model, ALL if vision.packs else NONE, vision=vision)
    batch = TokenBatch.of([Example(0, samples)])
    (chunk,) = plan([paths_of(samples)], 1 << 20, gradients=False, grain=int(vision.packs), cut=False)
    scores = module(MicroBatch(chunk, CarriedState(), batch, None)).outputs
    return scores.values[scores.index.argsort()]
