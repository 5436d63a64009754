"""Options of reinforcement learning's episodes."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from treadle.errors import require


@dataclass
class RolloutOptions:
    """How samples are drawn, and how an episode is made of them."""

    group_size: int = 8
    """Samples for each prompt."""
    max_new_tokens: int = 256
    """The longest reply."""
    temperature: float = 1.0
    """Of sampling, and of the log-probs in the loss."""
    top_k: int = 0
    """Sample from the likeliest so many tokens; 0 is off."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that hold this much probability; 1 is off."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a reply."""
    backend: Literal["native", "vllm"] = "native"
    """The sampler: treadle's own, or a vLLM server at --rollout.url."""
    url: str | None = None
    """The server's address, such as http://127.0.0.1:8000."""
    server_timeout: float = 600
    """Seconds that one call to the server may take, or a worker's next token."""
    server_sleeps: bool = False
    """The server shares the trainer's GPUs, and sleeps while it trains."""
    max_gap: float = 0.1
    """Stop where the server's log-probs are further than this from the trainer's, on average."""
    workers: int = 0
    """Ray workers that generate; 0 generates in the trainer's own ranks."""
    ray_address: str | None = None
    """A running Ray cluster's address, or auto. By default a local one is started and stopped."""
    max_staleness: int = 0
    """How many episodes generation may run ahead of training; 0 is synchronous."""
    tools: Any = None
    """Functions that the model may call, each as FILE.py:FUNCTION."""
    environment: Any = None
    """FILE.py:CLASS, with reset and step methods."""
    max_turns: int = 8
    """With tools or an environment: the most replies in a rollout. They share max_new_tokens."""
    tool_timeout: float = 60
    """Seconds that a tool, or an environment's step, may take."""
    cache_gb: float | None = None
    """Memory for the sampler's keys and values. By default chosen for the device."""
    reward_timeout: float = 600
    """Seconds that one call of a reward function may take."""
    steps_per_episode: int = 1
    """One episode generates for this many steps."""
    passes: int = 1
    """Train on each of an episode's batches this many times. Every pass counts as steps."""
    redraws: int = 0
    """Replace groups whose rewards are all equal with new prompts, in at most this many more rounds."""
    mask_truncated: bool = False
    """Leave replies that were cut off out of the loss."""
    correction_cap: float | None = None
    """Weight each token by its trainer-to-sampler ratio, up to this. By default 2 with replay or staleness."""
    saved: str | None = None
    """Train on a run's saved rollouts, and generate nothing."""
    only: bool = False
    """Generate, score and save rollouts, and train nothing."""

    def __post_init__(self) -> None:
        for name in ("group_size", "max_new_tokens", "steps_per_episode", "passes", "max_turns"):
            require(getattr(self, name) >= 1, f"--rollout.{name} must be at least 1.")
        for name in ("temperature", "cache_gb", "reward_timeout", "server_timeout", "max_gap", "tool_timeout"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"--rollout.{name} must be a positive, finite number.")
        require(self.top_k >= 0 and self.redraws >= 0, "--rollout.top_k and --rollout.redraws must be 0 or more.")
        require(0 < self.top_p <= 1, "--rollout.top_p must be above 0 and at most 1.")
        require(all(self.stop), "--rollout.stop has an empty string, which would end every reply at once.")
        require(self.correction_cap is None or self.correction_cap >= 1, "--rollout.correction_cap must be at least 1.")
        require(not (self.saved and self.only), "--rollout.saved with --rollout.only leaves nothing to do.")
        require(not self.redraws or self.group_size > 1, "--rollout.redraws needs a group_size of at least 2.")
        require(self.workers >= 0, "--rollout.workers must be 0 or more.")
        require(self.max_staleness >= 0, "--rollout.max_staleness must be 0 or more.")
        require(not (self.tools and self.environment), "Pass --rollout.tools or --rollout.environment, not both.")
        self._check_sampler()

    @property
    def remote(self) -> bool:
        """Whether generation runs outside the trainer's ranks."""
        return bool(self.workers or self.url)

    def in_process(self) -> "RolloutOptions":
        return replace(
            self, backend="native", url=None, server_sleeps=False, workers=0, ray_address=None, max_staleness=0
        )

    def _check_sampler(self) -> None:
        served = self.backend != "native"
        require(bool(self.url) == served, "--rollout.backend vllm and --rollout.url go together.")
        require(not served or str(self.url).startswith(("http://", "https://")), "--rollout.url must begin http(s)://.")
        require(not (served and self.workers), "A server takes the place of --rollout.workers. Pass only one.")
        require(self.workers or not self.ray_address, "--rollout.ray_address needs --rollout.workers.")
        require(served or not self.server_sleeps, "--rollout.server_sleeps needs --rollout.backend vllm.")
        require(
            self.remote or not self.max_staleness,
            "--rollout.max_staleness needs something to generate while training runs: --rollout.workers, or a server.",
        )
        require(
            not (self.server_sleeps and self.max_staleness),
            "A server that sleeps during training cannot run ahead of it. Use --rollout.max_staleness 0.",
        )
        require(
            not (self.saved and self.remote), "--rollout.saved generates nothing, so it needs no workers or server."
        )


@dataclass
class SyncOptions:
    """How new weights reach the workers or the server."""

    method: Literal["collective", "files"] | None = None
    """By default a collective for workers, and files for a server. Files go through the run's folder."""
    every: int = 1
    """Sync once in so many episodes; at most --rollout.max_staleness + 1."""
    bucket_mb: float = 64
    """How much is sent at a time."""
    warmup: bool = True
    """Begin with a dry run, which opens the connections and changes no weight."""
    verify: int = 2
    """Check the first so many syncs of each start: workers' checksums, or a server's log-probs."""
    dump: bool = False
    """Write both sides' weights before and after every sync, under sync/ in the run's folder."""

    def __post_init__(self) -> None:
        require(self.every >= 1, "--sync.every must be at least 1.")
        require(self.bucket_mb > 0, "--sync.bucket_mb must be positive.")
        require(self.verify >= 0, "--sync.verify must be 0 or more.")


@dataclass
class ReplayOptions:
    """Training again on earlier episodes' groups, beside the new ones."""

    episodes: int = 0
    """Keep the last so many episodes; 0 is off."""
    start: int = 1
    """The first episode to keep, counted from 1."""
    groups: int | None = None
    """Old groups added to each step. By default as many as it has new ones."""
    pick: Any = None
    """FILE.py:FUNCTION, called as pick(groups, count, random) to choose them. By default they are drawn uniformly."""

    def __post_init__(self) -> None:
        require(self.episodes >= 0, "--replay.episodes must be positive, or 0 for no replay.")
        require(self.start >= 1, "--replay.start must be at least 1.")
        require(self.groups is None or self.groups >= 1, "--replay.groups must be at least 1.")
        require(self.episodes or not (self.pick or self.groups), "Replay is off. Set --replay.episodes too.")
