"""The trainer's side of a weight sync, from any parallel layout."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

from treadle.engine.engine import Engine
from treadle.errors import TreadleError
from treadle.inference.options import SyncOptions
from treadle.inference.service import InferenceService, WeightUpdate
from treadle.model.weights.tensor_files import write_tensors
from treadle.model.weights.weightless import sampling_weights

FOLDER = "sync"  # inside the run's folder
_TRIES = 4


@dataclass
class WeightSync:
    """Gathers the weights of the engine's model `name`, and hands them to the service."""

    engine: Engine
    name: str
    service: InferenceService  # on the first rank
    options: SyncOptions
    folder: Path
    onload: Callable[[], None]  # brings the policy to the device, where models are offloaded
    _done: int = 0

    def push(self, version: int) -> None:
        """Sync the weights of step `version`. All ranks call it, since the weights are gathered from all."""
        self.onload()
        with self.engine.timers("sync"):
            if self.options.warmup and not self._done:
                self._send(WeightUpdate(iter(()), version, everything=True, dry=True))
            dump = self.folder / f"step-{version:08d}" if self.options.dump else None
            self._dump(dump, "before")
            self._send(WeightUpdate(iter(()), version, False, verify=self._done < self.options.verify, dump=dump))
            self._dump(dump, "after")
        self._done += 1

    def _send(self, update: WeightUpdate) -> None:
        ranks = self.engine.mesh.ranks
        for _ in range(_TRIES):
            everything = update.everything or ranks.decide(lambda: self.service.lacks_weights())
            weights = sampling_weights(self.engine, self.name, trained_only=not everything)
            weights = islice(weights, 1 if update.dry else None)
            if ranks.each(partial(self._load, replace(update, weights=weights, everything=everything)))[0]:
                return
        raise TreadleError(f"The weight sync failed {_TRIES} times in a row. The same command continues the run.")

    def _load(self, update: WeightUpdate) -> bool:
        try:
            return self.engine.mesh.ranks.first and self.service.load(update)
        finally:
            deque(update.weights, maxlen=0)  # the other ranks gather to the end, however far the first has read

    def _dump(self, folder: Path | None, moment: str) -> None:
        if folder is not None:
            first = self.engine.mesh.ranks.first
            weights = {key: t.cpu().contiguous() for key, t in sampling_weights(self.engine, self.name) if first}
            if first:
                folder.mkdir(parents=True, exist_ok=True)
                write_tensors(folder / f"trainer-{moment}.safetensors", weights)
