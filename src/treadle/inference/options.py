"""Options of the samplers that run outside the trainer's process, and of the weight sync that serves them."""

from dataclasses import dataclass
from typing import Literal

from treadle.errors import require
from treadle.inference.requests import Sampling


@dataclass
class SyncOptions:
    """Weight sync: how the policy's new weights reach the Ray workers or the inference server."""

    method: Literal["collective", "files"] | None = None
    """Send weights by a collective (the default for workers), or as files in the run's folder (for a server)."""
    every: int = 1
    """Sync the weights once in this many episodes; at most --rollout.max_staleness + 1."""
    bucket_mb: float = 64
    """Megabytes of weights to send at a time."""
    warmup: bool = True
    """Begin with a dry run of the weight sync, which opens the connections and changes no weight."""
    verify: int = 2
    """Check this many weight syncs after each start, by the workers' checksums or the server's log-probs."""
    dump: bool = False
    """For debugging: write both sides' weights before and after every sync, under sync/ in the run's folder."""

    def __post_init__(self) -> None:
        require(self.every >= 1, "--sync.every must be at least 1.")
        require(self.bucket_mb > 0, "--sync.bucket_mb must be positive.")
        require(self.verify >= 0, "--sync.verify must be 0 or more.")


@dataclass(frozen=True)
class ServerOptions:
    """An inference server, and what a run will ask of it."""

    url: str
    timeout: float  # seconds for one call, with its retries
    sleeps: bool  # during training steps
    sampling: Sampling


@dataclass(frozen=True)
class WorkerOptions:
    """A pool of Ray workers."""

    count: int
    ray_address: str | None  # None starts a local cluster
    timeout: float  # seconds of silence after which a worker counts as dead
    cache_bytes: int | None
    overlaps_training: bool
