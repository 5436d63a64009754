"""Options of reinforcement learning's episodes."""

from dataclasses import dataclass, field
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
    backend: Literal["native"] = "native"
    """The sampler."""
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
    """Weight each token by its trainer-to-sampler ratio, up to this. By default off, and 2 with replay."""
    saved: str | None = None
    """Train on a run's saved rollouts, and generate nothing."""
    only: bool = False
    """Generate, score and save rollouts, and train nothing."""

    def __post_init__(self) -> None:
        for name in ("group_size", "max_new_tokens", "steps_per_episode", "passes"):
            require(getattr(self, name) >= 1, f"--rollout.{name} must be at least 1.")
        for name in ("temperature", "cache_gb", "reward_timeout"):
            require(getattr(self, name) is None or getattr(self, name) > 0, f"--rollout.{name} must be positive.")
        require(self.top_k >= 0 and self.redraws >= 0, "--rollout.top_k and --rollout.redraws must be 0 or more.")
        require(0 < self.top_p <= 1, "--rollout.top_p must be above 0 and at most 1.")
        require(all(self.stop), "--rollout.stop has an empty string, which would end every reply at once.")
        require(self.correction_cap is None or self.correction_cap >= 1, "--rollout.correction_cap must be at least 1.")
        require(not (self.saved and self.only), "--rollout.saved with --rollout.only leaves nothing to do.")
        require(not self.redraws or self.group_size > 1, "--rollout.redraws needs a group_size of at least 2.")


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
