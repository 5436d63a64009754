"""Finds how a model takes images: on a tiny model with its real processor, a forest must give the stock log-probs."""

import io
import warnings
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from PIL import Image
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle import fallbacks
from treadle.batching.planner import paths_of, plan
from treadle.data.images.keys import mark_of
from treadle.data.images.reader import ImageReader, images_of
from treadle.data.images.store import ImageStore
from treadle.data.sample import Example, Sample
from treadle.engine.hardware import full_precision
from treadle.model.checking import FLOAT32_MODEL, Results, agrees, objection
from treadle.model.forward.capabilities import ALL, NONE
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.micro_batch import CarriedState, MicroBatch
from treadle.model.forward.paths import ModelPaths
from treadle.model.images.vision import Vision
from treadle.model.loading.stock import quietly
from treadle.model.objective import TokenBatch
from treadle.model.probing.tiny_model import tiny_model

PATH = "Packing images"
_NO_BUDGET = 1 << 20


@dataclass(frozen=True)
class _Verdict:
    bidirectional: bool = False
    why_not_packed: str | None = None


_VERDICTS: dict[tuple[object, ...], _Verdict] = {}  # by the model's class, its config and the processor's settings


def vision_of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Vision | None:
    """Return the model's way of taking images, or None if the tokenizer takes none. The model needs no weights."""
    images = images_of(tokenizer)
    if images is None:
        return None
    key = (type(model), model.config.to_json_string(), images.settings)
    if key not in _VERDICTS:
        with warnings.catch_warnings(action="ignore"), quietly(), full_precision(), fallbacks.not_recording_paths():
            _VERDICTS[key] = _probe(model, images)
    verdict = _VERDICTS[key]
    if verdict.why_not_packed:
        name = type(model).__name__
        fallbacks.fell_back(PATH, f"{name} takes images one sample at a time: {verdict.why_not_packed}")
    return Vision(model, images, packs=not verdict.why_not_packed, bidirectional=verdict.bidirectional)


@torch.no_grad()
def _probe(model: PreTrainedModel, images: ImageReader) -> _Verdict:
    """Try packing with causal attention, and then with an image's tokens seeing each other in both directions."""
    own_images = ImageReader(lambda: images.processor, [], ImageStore(), {})
    # Both trials share these. They are made inside a trial, where an error counts as an objection.
    tiny_vision = cache(lambda: Vision(tiny_model(model, towers=True), own_images))
    samples = cache(lambda: _samples(own_images))
    stock = cache(lambda: _logprobs(replace(tiny_vision(), packs=False), samples()))

    def trial(*, bidirectional: bool) -> bool:
        packed = _logprobs(replace(tiny_vision(), bidirectional=bidirectional), samples())
        return agrees(stock(), packed, FLOAT32_MODEL)

    differs = "a packed batch gives other results than its stock forward pass"
    for bidirectional in (False, True):
        with torch.autocast("cpu", enabled=False):
            reason = objection(partial(trial, bidirectional=bidirectional), differs, "its check does not run")
        if reason is None:
            return _Verdict(bidirectional=bidirectional)
        if reason != differs:
            break
    return _Verdict(why_not_packed=reason)


def _samples(images: ImageReader) -> tuple[Sample, ...]:
    """Return two samples that share an image. One has a second image. Both images are narrow, and so have few tiles."""
    random = np.random.default_rng(0)
    marks = []
    for shape in ((56, 224, 3), (224, 56, 3)):
        file = io.BytesIO()
        Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)).save(file, "PNG")
        stored = images.store.add(file.getvalue(), "the probe")
        marks.append(mark_of(stored.key))

    samples = []
    for text in (f"Look {marks[0]} one two", f"Look {marks[0]} and {marks[1]} three four"):
        tokens = np.array(images.ids(text, images.processor.tokenizer.encode))
        samples.append(Sample(tokens, scored=np.arange(len(tokens)) >= len(tokens) - 2))
    return tuple(samples)


def _logprobs(vision: Vision, samples: tuple[Sample, ...]) -> Results:
    capabilities = ALL if vision.packs else NONE
    module = LogProbModel(vision.model, ModelPaths(capabilities=capabilities, vision=vision))
    batch = TokenBatch.of([Example(0, samples)])
    (chunk,) = plan(
        [paths_of(samples)], _NO_BUDGET, gradients=False, prefix_block_size=capabilities.prefix_block_size, cut=False
    )
    scores = module(MicroBatch(chunk, CarriedState(), batch, objective=None)).outputs
    return Results.of_logprobs(scores.values[scores.index.argsort()])
