"""`Result.model` of a language task, which is loaded only if it is asked for."""

import json
from dataclasses import fields
from functools import cached_property

import torch

from treadle.checkpoint.marker import MARKER, is_run
from treadle.checkpoint.restore import find_source
from treadle.checkpoint.store import Store
from treadle.errors import require
from treadle.model.backbone import Model
from treadle.report.library_bars import library_bars
from treadle.run.lifecycle import Result


class LanguageResult(Result):
    """Its `model` is a plain transformers model with any LoRA merged: model/, or after a stop the last checkpoint."""

    _device: torch.device

    @classmethod
    def of(cls, result: Result, device: torch.device) -> "LanguageResult":
        lazy = cls(**{each.name: getattr(result, each.name) for each in fields(result)})
        del vars(lazy)["model"]
        vars(lazy).update(_device=device)
        return lazy

    @cached_property
    def model(self) -> Model:
        folder = self.folder
        exported = is_run(folder) and json.loads((folder / MARKER).read_text())["finished"] == self.step
        path = folder / "model" if exported and (folder / "model").is_dir() else Store(folder).path(self.step)
        require(path.is_dir(), f"{folder} holds no weights of step {self.step}, so this result has no model.")
        with torch.random.fork_rng(devices=[]), library_bars("warning"):
            return find_source(path).load(None).to(self._device).eval()
