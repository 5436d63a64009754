"""Chooses the validation metric that ranks the trials. It must mean the same in all of them."""

import logging
from collections.abc import Sequence

from treadle.commands.sweep.checking import CheckedSetting
from treadle.commands.sweep.grid import Setting, varied_flags
from treadle.errors import InputError, require
from treadle.loop.best import default_metric
from treadle.tasks.options import is_reinforcement

logger = logging.getLogger(__name__)

_LOSS_FLAGS = ("objective", "dpo.", "kto.", "distill.", "rollout.temperature")
_REWARD_FLAGS = ("reward", "judge.", "rollout.environment", "rollout.agent", "rollout.failure_reward")
# For the last part of a metric's name, this has the beginnings of the flags that change how that metric is defined.
_DEFINING_FLAGS = {
    **dict.fromkeys(("loss", "margin", "chosen", "rejected"), _LOSS_FLAGS),
    **dict.fromkeys(("reward", "reward_std", "pass"), _REWARD_FLAGS),
}
_TOKEN_METRICS = ("loss", "cross_entropy")  # These depend on which tokens are scored.
_SUBSTITUTES = ("accuracy", "cross_entropy")  # One of these ranks the trials where their losses cannot.


def choose_metric(settings: Sequence[Setting], checked: Sequence[CheckedSetting]) -> str:
    """Return `--save.best`, or else the metric that a run follows by default, or else a substitute for that."""
    options = settings[0].options
    reported = checked[0].metrics
    require(
        reported,
        "A sweep ranks its trials on held-out data. Pass --data.valid, or hold out a part of the training data with "
        "--data.valid_share 0.1.",
    )
    require(
        not (options.data.valid_share and "data.train" in varied_flags(settings)),
        "With data.train in --grid, --data.valid_share would hold out other rows for each trial. Pass --data.valid.",
    )
    metric = options.save.best or default_metric(reported, preferred=options.preferred_metric)
    assert metric is not None
    objection = _why_incomparable(metric, settings, checked)
    if objection is None:
        return metric

    prefix, _, _ = metric.rpartition("/")
    substitutes = [f"{prefix}/{name}" for name in _SUBSTITUTES if f"{prefix}/{name}" in reported]
    comparable = [name for name in substitutes if _why_incomparable(name, settings, checked) is None]
    # On its own samples, a model's cross-entropy says how sure it is, and not how good.
    if not comparable or is_reinforcement(options):
        raise InputError(
            f"The trials cannot be ranked by {metric}, since {objection}. Name a metric that means the same in all of "
            "them with --save.best, score their replies with --eval.reward, or run one sweep for each such value."
        )
    if options.save.best or options.save.best_mode != "auto":
        raise InputError(
            f"The trials cannot be ranked by {metric}, since {objection}. Pass --save.best {comparable[0]}, with no "
            "--save.best_mode."
        )
    logger.info("The trials are ranked by %s, and not by %s, since %s.", comparable[0], metric, objection)
    return comparable[0]


def choose_tie_breaker(metric: str, settings: Sequence[Setting], checked: Sequence[CheckedSetting]) -> str | None:
    """Return the validation loss, if it can order trials that tie. Early in a run, an accuracy is often 0 in all."""
    losses = [name for name in checked[0].metrics if name.endswith("/loss")]
    if not losses or metric in losses or _why_incomparable(losses[0], settings, checked):
        return None
    return losses[0]


def _why_incomparable(metric: str, settings: Sequence[Setting], checked: Sequence[CheckedSetting]) -> str | None:
    """Return, as a clause, the reason why this metric's values cannot be compared between the settings, if any."""
    varied = varied_flags(settings)
    kind, _, _ = metric.rpartition("/")[2].partition("@")  # as in eval/pass@8
    defining = [flag for flag in varied if flag.startswith(_DEFINING_FLAGS.get(kind, ()))]
    if "reward" in defining and settings[0].options.eval.reward is not None:
        defining.remove("reward")  # Evaluations then have a reward of their own.
    if defining:
        return f"{defining[0]} changes what that measures"
    suspects = " or ".join(flag for flag in varied if flag.startswith(("data.", "model", "tokenizer"))) or "the grid"
    if kind in _TOKEN_METRICS:
        if len({setting.valid_tokens for setting in checked}) > 1:
            return f"{suspects} changes which tokens of the validation data are scored"
    elif len({setting.valid_rows for setting in checked}) > 1:
        return f"{suspects} changes which rows of the validation data are read"
    return None
