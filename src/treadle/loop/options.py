"""The options of the training loop: `--save.*`, `--eval.*` and `--guard.*`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from treadle.choices import Strings, as_list
from treadle.errors import require
from treadle.flags import option

REWARD_NAMES = ("exact", "number", "math", "tests")  # These name built-in rewards, even where a file has that name.


def _check_cadence(options: "SaveOptions | EvalOptions", group: str) -> None:
    """Refuse a negative interval. `group` is the first part of the flags' names, such as "save"."""
    for name in ("every_steps", "every_epochs", "every_seconds"):
        interval = getattr(options, name) or 0
        require(interval >= 0, f"--{group}.{name} must be positive, or 0 for never.")


@dataclass
class SaveOptions:
    """Checkpoints. One is saved whenever any interval has passed, and always when the run ends or is stopped."""

    every_steps: int | None = None
    """Save a checkpoint every this many steps."""
    every_epochs: int | float | None = None
    """Save a checkpoint every this many epochs. With 0.25, that is four times in each."""
    every_seconds: float | None = 900
    """Save a checkpoint when this many seconds have passed since the last one; 0 is never."""
    keep: int = 3
    """How many of the newest checkpoints to keep; 0 keeps all."""
    best: str | None = None
    """Also keep the best checkpoint by this evaluation metric. The default is eval/loss, eval/reward or eval/f1."""
    best_mode: Literal["auto", "min", "max"] = "auto"
    """Whether the best metric is the lowest or the highest; auto takes the lowest loss, error or perplexity."""
    background: bool = True
    """Write checkpoints asynchronously while training goes on, from a copy of the state in host memory."""

    def __post_init__(self) -> None:
        _check_cadence(self, "save")
        require(self.keep >= 0, "--save.keep must be positive, or 0 to keep every checkpoint.")
        require(
            self.best is None or self.best.startswith("eval/"),
            f"--save.best takes an evaluation metric, such as eval/loss, not {self.best!r}.",
        )


@dataclass
class EvalOptions:
    """Validation. It runs whenever any interval has passed, and after the last step."""

    every_steps: int | None = None
    """Evaluate every this many steps."""
    every_epochs: int | float | None = None
    """Evaluate every this many epochs. With 0.25, that is four times in each."""
    every_seconds: float | None = None
    """Evaluate when this many seconds have passed since the last evaluation."""
    before_training: bool = False
    """Also evaluate the untrained model, at step 0."""
    max_examples: int | None = None
    """Evaluate on at most this many examples from the start of each validation set, test set or benchmark."""
    samples: int = 1
    """With a reward: replies for each prompt. One is greedy; more are sampled, and give eval/pass@K."""
    pass_reward: float = 1.0
    """The least reward with which a reply counts as right in pass@K."""
    replies: int = 0
    """Outside RL: keep replies to this many prompts of each set in eval/. With --eval.reward the default is all."""
    max_new_tokens: int = 256
    """Outside RL: the most tokens in a reply, for --eval.replies and --eval.reward."""
    benchmarks: Strings = option([], holds="path")
    """lm-eval tasks to run at each evaluation, by name or as YAML files. They are logged as benchmark/NAME/METRIC."""
    patience: int | None = None
    """Early stopping: finish after this many evaluations without a better --save.best, and export the best model."""
    _: KW_ONLY
    reward: Any = option(None, holds="sources", names=REWARD_NAMES, prose=True)
    """Generate replies to the held-out prompts, and score them as --reward does in RL. This gives eval/reward."""
    reward_timeout: float = 600
    """Time limit in seconds for one call of a function of --eval.reward, or for a judge's outage."""
    benchmark_chat: bool | None = None
    """Prompt the benchmarks through the chat template. By default, only those written for chat models, as IFEval is."""
    benchmark_shots: int | None = None
    """Put this many solved examples before each question of a benchmark. By default each task has its own number."""
    benchmark_code: bool = False
    """Allow benchmarks such as HumanEval, which run the code that the model writes on this machine, with no sandbox."""

    def __post_init__(self) -> None:
        self.benchmarks = as_list(self.benchmarks)
        _check_cadence(self, "eval")
        require(self.patience is None or self.patience >= 1, "--eval.patience must be at least 1.")
        require(
            self.patience is None or self.every_steps or self.every_epochs,
            "--eval.patience counts evaluations. Pass --eval.every_steps or --eval.every_epochs too.",
        )
        require(self.max_examples is None or self.max_examples > 0, "--eval.max_examples must be at least 1.")
        require(self.reward_timeout > 0, "--eval.reward_timeout must be positive.")
        require(self.samples >= 1, "--eval.samples must be at least 1.")
        require(self.replies >= 0, "--eval.replies must be positive, or 0 for none.")
        require(self.max_new_tokens >= 1, "--eval.max_new_tokens must be at least 1.")
        require((self.benchmark_shots or 0) >= 0, "--eval.benchmark_shots must be at least 0.")


@dataclass
class GuardOptions:
    """Detection of non-finite updates, loss spikes and stalled steps."""

    max_skips: int = 20
    """Stop after this many updates in a row were skipped for a non-finite loss or gradient."""
    spike_deviations: float = 8.0
    """Warn of a loss spike when the loss is this many standard deviations above its recent mean; 0 is off."""
    stall_seconds: float = 1800
    """Log every thread's stack when a step takes this many seconds; 0 is off."""

    def __post_init__(self) -> None:
        require(self.max_skips >= 1, "--guard.max_skips must be at least 1.")
        require(self.spike_deviations >= 0, "--guard.spike_deviations must be positive, or 0 for off.")
        require(self.stall_seconds >= 0, "--guard.stall_seconds must be positive, or 0 for off.")
