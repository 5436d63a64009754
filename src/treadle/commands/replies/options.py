"""Defines the options of `treadle generate` that apply to a file of prompts. This module imports nothing heavy."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.choices import check_choices
from treadle.errors import require
from treadle.rollout.options import JudgeOptions
from treadle.rollout.rewards.items import judge_models, runs_tests
from treadle.rollout.sandbox.options import SandboxOptions


@dataclass(kw_only=True)
class ReplyOptions:
    """Rejection sampling: how many replies each prompt of --data gets, how they are scored, and which are kept."""

    samples: int = 1
    """Sample this many replies to each prompt."""
    reward: Any = None
    """Score replies as RL does: with a built-in, a reward model, judge:MODEL, FILE.py:FUNCTION, or a list of them."""
    keep: Literal["all", "best", "pairs"] = "all"
    """Keep every reply (labelled for kto), each prompt's best (for sft), or its best and its worst (for dpo)."""
    min_reward: float | None = None
    """The least reward of a right reply, for --keep, the labels and pass@k. For right-or-wrong rewards it is 1."""
    reward_timeout: float = 600
    """Time limit in seconds for one call of a reward function, which gets a whole batch, or for a judge's outage."""
    judge: JudgeOptions = field(default_factory=JudgeOptions)
    sandbox: SandboxOptions = field(default_factory=SandboxOptions)

    def __post_init__(self) -> None:
        check_choices(self)
        require(self.samples >= 1, f"--samples must be at least 1, not {self.samples}.")
        require(not math.isnan(self.min_reward or 0), "--min_reward must be a number.")
        require(0 < self.reward_timeout < math.inf, "--reward_timeout must be a positive, finite number.")
        unmet = self._unmet_needs()
        require(not unmet, " ".join(unmet))

    def _unmet_needs(self) -> list[str]:
        """Return a sentence for each flag that is set, and cannot act without another."""
        sentences = []
        if self.reward is None:
            if self.keep != "all":
                sentences.append(f"--keep {self.keep} needs --reward, which tells the replies apart.")
            if self.min_reward is not None:
                sentences.append("--min_reward needs --reward.")
            if self.reward_timeout != ReplyOptions.reward_timeout:
                sentences.append("--reward_timeout needs --reward.")
        if self.samples == 1:
            if self.keep == "pairs":
                sentences.append("--keep pairs needs --samples 2 or more.")
            if self.judge.mode == "rank":
                sentences.append("--judge.mode rank needs --samples 2 or more.")
        if self.judge != JudgeOptions() and not judge_models(self.reward):
            sentences.append("The --judge.* flags need --reward judge:MODEL.")
        if self.judge.concurrency != JudgeOptions.concurrency and not self.judge.url:
            sentences.append("--judge.concurrency needs --judge.url.")
        if self.sandbox != SandboxOptions() and not runs_tests(self.reward):
            sentences.append("The --sandbox.* flags need --reward tests.")
        return sentences

    @property
    def makes_training_rows(self) -> bool:
        """Whether the rows are made for training, so that a task reads their sampled reply whatever else they hold."""
        return self.samples > 1 or self.reward is not None

    @property
    def pass_reward(self) -> float:
        """The least reward with which a reply counts as right, in its label and in pass@k."""
        if self.min_reward is None:
            return 1.0
        return self.min_reward
