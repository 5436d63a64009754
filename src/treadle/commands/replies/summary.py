"""Sums up the replies of `treadle generate`: how many were cut off, their mean reward, and pass@k."""

import logging
import statistics
from collections.abc import Iterable, Sequence
from itertools import chain

from treadle.commands.replies.options import ReplyOptions
from treadle.report.jsonl import JsonObject
from treadle.report.summary import metrics_text, reward_text
from treadle.report.units import number
from treadle.rollout.metrics import pass_at_k

logger = logging.getLogger(__name__)


class Summary:
    """The figures of a finished file, of which each of the `groups` has the rows of one prompt."""

    def __init__(self, groups: Iterable[Sequence[JsonObject]], options: ReplyOptions) -> None:
        self._options = options
        self._rewards_by_prompt: list[list[float | None]] = []
        self._truncated = 0
        for rows in groups:
            self._truncated += len([row for row in rows if row["truncated"]])
            if options.reward is None:  # A column of that name is then the prompt file's own.
                self._rewards_by_prompt.append([None] * len(rows))
            else:
                self._rewards_by_prompt.append([row["reward"] for row in rows])
        self._prompts = len(self._rewards_by_prompt)
        self._replies = self._prompts * options.samples
        self.rewards = [reward for reward in chain.from_iterable(self._rewards_by_prompt) if reward is not None]

    def metrics(self) -> dict[str, float]:
        """Return the counts, and if any reply has a reward, the mean reward and pass@k. Other figures are shares."""
        metrics = {"prompts": self._prompts, "replies": self._replies, "truncated": self._truncated / self._replies}
        if self._options.reward is not None:
            metrics["left_out"] = 1 - len(self.rewards) / self._replies
        if self.rewards:
            metrics["reward"] = statistics.fmean(self.rewards)
            metrics |= self._pass_rates()
        return metrics

    def _pass_rates(self) -> dict[str, float]:
        """Return pass@k for each power of two below the number of samples, and for that number."""
        samples = self._options.samples
        powers_of_two = [2**exponent for exponent in range(samples.bit_length())]
        pass_reward = self._options.pass_reward
        return {f"pass@{k}": pass_at_k(self._rewards_by_prompt, k, pass_reward) for k in [*powers_of_two, samples]}

    def log(self, *, kept: int, min_reward: float) -> None:
        """Say what was sampled, and that `kept` rows were written. `min_reward` is what a best reply needed."""
        logger.info("Sampled %s replies to %s prompts.", number(self._replies), number(self._prompts))
        if self._truncated:
            logger.warning("%d of %d replies were cut off. See --max_new_tokens.", self._truncated, self._replies)
        if self._options.keep != "all":
            self._log_kept(kept, min_reward)
        if self.rewards:
            logger.info(
                "Mean reward %s. With a reward of %g or more as right: %s.",
                reward_text(self.metrics()),
                self._options.pass_reward,
                metrics_text(self._pass_rates()),
            )

    def _log_kept(self, kept: int, min_reward: float) -> None:
        highest = max(self.rewards, default=None)
        if kept:
            what = "the best reply" if self._options.keep == "best" else "a pair of replies"
            logger.info("Kept %s for %s of %s prompts.", what, number(kept), number(self._prompts))
        elif highest is None:
            logger.warning("The file is empty, since no reply got a reward.")
        elif highest < min_reward:
            logger.warning(
                "The file is empty, since the highest reward is %g, and %g is needed. Raise --samples, or lower "
                "--min_reward.",
                highest,
                min_reward,
            )
        else:
            logger.warning("The file is empty, since no prompt's replies differ in their rewards. Raise --samples.")
