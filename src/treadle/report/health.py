"""Warns when a run's metrics show that it is learning nothing, or the wrong thing."""

import math
from statistics import fmean

from treadle import notices
from treadle.loop.callback import Callback
from treadle.loop.trainer import Trainer
from treadle.report.jsonl import JsonObject, plain, scalars
from treadle.report.summary import is_training
from treadle.report.units import number

WINDOW = 8  # this many of the latest steps are judged together; a shorter run is judged at its end
TREND_SPAN = 3  # a trend compares this many of the first measurements with as many of the latest
HISTORY_STEPS = 32  # once so many steps in a row have had no gradient, even a solved task is a waste
_HISTORY_METRICS = ("grad_norm", "reward", "reward_std", "truncated")
_TREND_METRICS = ("entropy", "logprob_gap")

StepMetrics = dict[str, float]


class Health(Callback):
    """Checks each row of metrics. `trains` is false for a run that only generates rollouts."""

    trainer: Trainer  # given to `on_start`

    def __init__(self, *, trains: bool = True) -> None:
        self.trains = trains
        self.recent: list[StepMetrics] = []  # the _HISTORY_METRICS of the latest steps
        self.trends: dict[str, list[float]] = {}  # the first and the latest TREND_SPAN values of each of _TREND_METRICS
        self.rewards: list[float] = []  # the lowest and the highest mean reward of a step
        self.lowest: dict[str, list[float]] = {}  # by validation loss: its lowest value, the step, and rises since

    def on_start(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def on_row(self, row: JsonObject) -> None:
        metrics = scalars(plain(row))
        if not is_training(row):
            for name, value in metrics.items():
                if name.startswith("eval/") and name.endswith("/loss"):
                    self._check_validation(name, value, row["step"])
            return

        self._record_step(metrics)
        if len(self.recent) >= WINDOW or self.trainer.state.finished:
            window = self.recent[-WINDOW:]
            self._check_truncation(window)
            self._check_reward(window)
            if self.trains:
                self._check_gradient(window, reinforcement="reward" in row)
        self._record_trends(metrics)
        self._check_entropy()
        self._check_logprob_gap()

    def state_dict(self) -> JsonObject:
        return {"recent": self.recent, "trends": self.trends, "rewards": self.rewards, "lowest": self.lowest}

    def load_state_dict(self, state: JsonObject) -> None:
        self.recent = state.get("recent", self.recent)
        self.trends = state.get("trends", self.trends)
        self.rewards = state.get("rewards", self.rewards)
        self.lowest = state.get("lowest", self.lowest)

    def _record_step(self, metrics: StepMetrics) -> None:
        step = {name: metrics[name] for name in _HISTORY_METRICS if name in metrics}
        history = [*self.recent, step]
        self.recent = history[-HISTORY_STEPS:]
        if "reward" in metrics:
            rewards = [metrics["reward"], *self.rewards]
            self.rewards = [min(rewards), max(rewards)]

    def _record_trends(self, metrics: StepMetrics) -> None:
        for name in _TREND_METRICS:
            if name in metrics:
                values = [*self.trends.get(name, ()), metrics[name]]
                first = values[:TREND_SPAN]
                later = values[TREND_SPAN:]
                self.trends[name] = first + later[-TREND_SPAN:]

    def _check_truncation(self, window: list[StepMetrics]) -> None:
        """Warn if most replies reach the token limit."""
        shares = [step["truncated"] for step in window if "truncated" in step]
        if shares and fmean(shares) > 0.5:
            notices.warn(
                "truncated",
                f"{fmean(shares):.0%} of the replies in the last {_steps(len(shares))} were cut off before they ended. "
                "Raise --rollout.max_new_tokens, or if the model never writes its end token, set --rollout.stop.",
            )

    def _check_reward(self, window: list[StepMetrics]) -> None:
        """Warn if the reward has differed neither between steps nor between the replies of a recent step."""
        if not self.rewards:
            return
        lowest, highest = self.rewards
        if math.isclose(lowest, highest) and all(step.get("reward_std", 1) < 1e-9 for step in window):
            notices.warn(
                "constant_reward",
                f"Every reply so far has had the reward {number(lowest)}, so none is better than another. "
                "Read some replies with `treadle report`, and check that the reward finds their answers. If it does, "
                "the prompts are too hard or too easy for this model.",
            )

    def _check_gradient(self, window: list[StepMetrics], *, reinforcement: bool) -> None:
        """Warn if more than half of the steps had no gradient, not counting those that solved their prompts."""
        idle = [step for step in window if step.get("grad_norm") == 0]
        wasted = len(idle) - self._count_solved(idle)
        if 2 * wasted <= len(window):
            return
        if reinforcement:
            remedy = (
                "A group teaches nothing if its replies all get the same reward, or are all masked. Raise "
                "--rollout.group_size or --batch_size, give partial credit, or use prompts that are solved sometimes."
            )
        else:
            remedy = "Check that the loss depends on the trained weights, and that the rows have tokens to train on."
        notices.warn(
            "no_gradient",
            f"{len(idle)} of the last {_steps(len(window))} trained on nothing: the gradient was zero. {remedy}",
        )

    def _count_solved(self, idle: list[StepMetrics]) -> int:
        """Return how many of these steps with no gradient had a higher reward than the recent steps with one.

        Once a task is mostly solved, whole groups are right and give no gradient. That is success, not a fault.
        """
        rewards_with_gradient = []
        for step in self.recent:
            if step.get("grad_norm") != 0 and "reward" in step:
                rewards_with_gradient.append(step["reward"])
        if not idle or not rewards_with_gradient:
            return 0
        mean_reward = fmean(rewards_with_gradient)
        solved = [step for step in idle if "reward" in step and step["reward"] > mean_reward]
        return len(solved)

    def _check_entropy(self) -> None:
        # One low value is enough: with no entropy left, every later group is equal, and has none measured.
        first, latest = self._trend("entropy", last=1)
        if latest < 0.1 * first:
            notices.warn(
                "entropy_collapse",
                f"The entropy has collapsed from {number(first)} to {number(latest)}: the model gives one reply to a "
                "prompt, and has stopped exploring. Unless the task is solved, lower --optim.lr, or raise "
                "--rollout.temperature, --grpo.clip_high or the weight of the KL term.",
            )

    def _check_logprob_gap(self) -> None:
        first, latest = self._trend("logprob_gap", last=TREND_SPAN)
        if latest > max(3 * first, 0.05):  # rounding in bfloat16 alone gives 0.01 to 0.02
            notices.warn(
                "logprob_gap",
                f"The gap between the sampler's and the trainer's log-probs has grown from {number(first)} to "
                f"{number(latest)} a token. Check that the sampler gets every weight (--sync.verify) and has the "
                "trainer's precision, and set --rollout.correction_cap to correct for the rest.",
            )

    def _trend(self, name: str, *, last: int) -> tuple[float, float]:
        """Return a metric's mean at the start and the mean of its `last` values, or zeros if it has too few values."""
        values = self.trends.get(name, [])
        if len(values) < TREND_SPAN + last:
            return 0.0, 0.0
        return fmean(values[:TREND_SPAN]), fmean(values[-last:])

    def _check_validation(self, name: str, value: float, step: int) -> None:
        """Record a validation loss, and warn if it has stayed clearly above its lowest value."""
        lowest, lowest_step, rises = self.lowest.get(name, (value, step, 0))
        margin = max(0.02 * abs(lowest), 0.005)
        if value > lowest + margin:
            rises += 1
        else:
            rises = 0
        if value < lowest:
            self.lowest[name] = [value, step, 0]
        else:
            self.lowest[name] = [lowest, lowest_step, rises]

        # One higher value may be noise, unless the run ends on it. With --export.best, the result is not affected.
        rises_needed = 1 if self.trainer.state.finished else 2
        if rises >= rises_needed and not self.trainer.best.exported:
            message = (
                f"{name} has turned upward, from {number(lowest)} at step {lowest_step} to {number(value)} at step "
                f"{step}: the model is overfitting, or the learning rate is too high. Pass --eval.patience or "
                "--export.best true to keep the best model, or train for fewer steps, at a lower --optim.lr or on "
                "more data."
            )
            if name.endswith("/chats/loss"):
                message += " If it trains mostly on documents, it is forgetting: mix more chats into --data.train."
            notices.warn("validation_loss", message)


def _steps(count: int) -> str:
    """Return the words that follow "the last" in a warning: `8 steps`, or just `step`."""
    if count > 1:
        return f"{count} steps"
    return "step"
