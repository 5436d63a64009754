"""The trainer's side of a weight sync: it gathers the policy's weights from all ranks, and gives them to a service."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from treadle.engine.engine import Engine
from treadle.errors import TreadleError
from treadle.inference.options import SyncOptions
from treadle.inference.service import InferenceService, WeightUpdate
from treadle.model.weights.tensor_files import write_tensors
from treadle.model.weights.weightless import sampling_weights

FOLDER = "sync"  # in the run's folder
_TRIES = 4


@dataclass
class WeightSync:
    """Sends the weights of the engine's model `name` to the service."""

    engine: Engine
    name: str
    service: InferenceService  # Only the first rank has one.
    options: SyncOptions
    folder: Path  # where --sync.dump writes
    onload: Callable[[], None]  # brings the policy to the device, in a run that offloads models
    _syncs_done: int = 0

    def push(self, version: int) -> None:
        """Send the weights of step `version`. All ranks must call this, since the weights are gathered from all."""
        self.onload()
        with self.engine.timers("sync"):
            if self.options.warmup and self._syncs_done == 0:
                self._send(version, dry=True)
            verify = self._syncs_done < self.options.verify
            if self.options.dump:
                dump = self.folder / f"step-{version:08d}"
                self._dump(dump / "trainer-before.safetensors")
                self._send(version, verify=verify, dump=dump)
                self._dump(dump / "trainer-after.safetensors")
            else:
                self._send(version, verify=verify)
        self._syncs_done += 1

    def _send(self, version: int, *, dry: bool = False, verify: bool = False, dump: Path | None = None) -> None:
        ranks = self.engine.mesh.ranks
        for _ in range(_TRIES):
            everything = dry or ranks.run_on_first(lambda: self.service.lacks_weights())
            weights = sampling_weights(self.engine, self.name, trained_only=not everything)
            if dry:
                weights = islice(weights, 1)  # One tensor is enough to open the connections.
            update = WeightUpdate(weights, version, everything=everything, dry=dry, verify=verify, dump=dump)
            loaded_by_rank = ranks.run_on_all(partial(self._load, update))
            if loaded_by_rank[0]:
                return
        raise TreadleError(f"The weight sync failed {_TRIES} times in a row. The same command continues the run.")

    def _load(self, update: WeightUpdate) -> bool:
        try:
            return self.engine.mesh.ranks.first and self.service.load(update)
        finally:
            # Every rank must take part in gathering every weight, however many of them the service has read.
            for _ in update.weights:
                pass

    def _dump(self, file: Path) -> None:
        is_first = self.engine.mesh.ranks.first
        # The other ranks only take part in gathering the weights, and keep none.
        weights = {name: weight.cpu() for name, weight in sampling_weights(self.engine, self.name) if is_first}
        if is_first:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_tensors(file, weights)
