"""The interface of a sampler outside the trainer's process: a pool of Ray workers, or an inference server."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from treadle.inference.requests import Completion, Request, Sampling
from treadle.model.weights.weightless import NamedTensor


@dataclass(frozen=True)
class WeightUpdate:
    """The weights of one sync, and what the service is to do with them."""

    weights: Iterator[NamedTensor]  # These can be read once. Adapters are not merged.
    version: int  # the number of training steps that are done
    everything: bool  # whether the frozen weights come too, and not only those that train
    dry: bool = False  # With this, the service goes through a sync and changes no weight.
    verify: bool = False  # With this, checksums are compared, if the service can compute them.
    dump: Path | None = None  # a folder for the service's weights before and after the sync, if it can write them


class InferenceService(Protocol):
    """A sampler that has its own copy of the policy's weights. Only the first rank talks to it.

    `generate` runs on another thread's event loop, at the same time as the other methods.
    """

    async def generate(self, request: Request, sampling: Sampling, group: int) -> Completion:
        """Sample one completion, waiting through any sync or restart. Requests of one `group` share a prompt."""

    def lacks_weights(self) -> bool:
        """Return whether some part of the service needs all the weights, frozen ones too, before it can generate."""

    def load(self, update: WeightUpdate) -> bool:
        """Take new weights, even in the middle of generation. Return False if the sync must be tried again."""

    def sleep(self) -> None:
        """Free device memory for training. Nothing will be generated until the next `load`."""

    def idle_seconds(self) -> float | None:
        """Return how long the service has had nothing to do, on average over its workers, or None if it cannot tell."""

    def close(self) -> None:
        """End the service's workers, and delete its files."""
