"""Computes the metrics of rollouts: reward, length, truncation and pass@k."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

from treadle.rollout.rollout import Group, Rollout, rewards_differ, rollouts_in

ENVIRONMENT_NAME = "environment/name"  # the key in a rollout's extras, in a run with several environments


def summarise(groups: Sequence[Group]) -> dict[str, float]:
    """Return means over the groups' rollouts. `left_out` is the share of them that has no reward."""
    rollouts = rollouts_in(groups)
    return _means(rollouts) | _means_by_environment(rollouts)


def summarise_evaluation(groups: Sequence[Group], pass_reward: float) -> dict[str, float]:
    """Return what `summarise` does, and also pass@k if each prompt has several rollouts."""
    metrics = summarise(groups)
    if len(groups[0]) > 1:
        metrics |= pass_rates(groups, pass_reward)
    return metrics


def evaluation_metric_names(samples: int) -> tuple[str, ...]:
    """Return the metrics that `summarise_evaluation` gives for any rollouts, with this many for each prompt."""
    names = ("reward", "left_out", "reward_std", "length", "truncated")
    if samples > 1:
        return (*names, "pass@1", f"pass@{samples}")
    return names


def _means_by_environment(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return the same means for each named environment, with its share of the rollouts, as environments/NAME/..."""
    by_name = defaultdict(list)
    for rollout in rollouts:
        if rollout.extras.get(ENVIRONMENT_NAME) is not None:
            by_name[rollout.extras[ENVIRONMENT_NAME]].append(rollout)
    metrics = {}
    for name, own in by_name.items():
        metrics[f"environments/{name}/share"] = len(own) / len(rollouts)
        for metric, value in _means(own).items():
            metrics[f"environments/{name}/{metric}"] = value
    return metrics


def _means(rollouts: Sequence[Rollout]) -> dict[str, float]:
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    metrics = {
        "reward": _mean(rewards),
        "left_out": _mean(rollout.reward is None for rollout in rollouts),
    }
    if any("turns/count" in rollout.extras for rollout in rollouts):  # A plain reply cannot fail.
        metrics["failed"] = _mean(bool(rollout.error) for rollout in rollouts)
    metrics["reward_std"] = _standard_deviation(rewards)
    metrics["length"] = _mean(len(rollout.tokens) for rollout in rollouts)
    metrics["truncated"] = _mean(rollout.truncated for rollout in rollouts)
    extra_names = dict.fromkeys(chain.from_iterable(rollout.extras for rollout in rollouts))
    for name in extra_names:
        if name.startswith(("reward/", "metric/")) or name in ("turns/count", "turns/failures"):
            metrics[name] = _mean(rollout.extras.get(name) for rollout in rollouts)
    return metrics


def without_rewards(metrics: dict[str, float]) -> dict[str, float]:
    """Return those of the metrics that mean something in a task which has no rewards."""
    return {name: value for name, value in metrics.items() if "reward" not in name and name != "left_out"}


def equal_group_share(groups: Sequence[Group]) -> float:
    """Return the share of the groups in which all rewards are equal, so that GRPO learns nothing from them."""
    if not groups:
        return 0.0
    equal_groups = [group for group in groups if not rewards_differ(group)]
    return len(equal_groups) / len(groups)


def pass_rates(groups: Sequence[Group], pass_reward: float) -> dict[str, float]:
    """Return pass@1 and pass@K for groups of K rollouts. A rollout passes if its reward is at least `pass_reward`.

    A failed rollout never passes. A group in which no rollout has a reward is left out.
    """
    rewards_by_prompt = []
    for group in groups:
        rewards_by_prompt.append([_reward_unless_failed(rollout) for rollout in group])
    return {f"pass@{k}": pass_at_k(rewards_by_prompt, k, pass_reward) for k in (1, len(groups[0]))}


def _reward_unless_failed(rollout: Rollout) -> float | None:
    if rollout.error and rollout.reward is not None:
        return math.nan  # It counts as a reward, and reaches no threshold.
    return rollout.reward


def pass_at_k(rewards_by_prompt: Sequence[Sequence[float | None]], k: int, pass_reward: float) -> float:
    """Return the unbiased estimate of the chance that any of k replies to a prompt is right (arXiv 2107.03374).

    For n replies of which c are right, that is 1 - C(n - c, k) / C(n, k). A prompt without any reward is left out.
    """
    chances = []
    for rewards in rewards_by_prompt:
        if any(reward is not None for reward in rewards):
            right = [reward for reward in rewards if reward is not None and reward >= pass_reward]
            choices = math.comb(len(rewards), k)
            wrong_choices = math.comb(len(rewards) - len(right), k)
            chances.append((choices - wrong_choices) / choices)
    return _mean(chances)


def mean_of_logs(sizes_and_metrics: Sequence[tuple[int, dict[str, float]]]) -> dict[str, float]:
    """Return the mean of each metric that reward functions logged over several batches, weighted by their sizes."""
    values_by_name = defaultdict(list)
    sizes_by_name = defaultdict(list)
    for size, metrics in sizes_and_metrics:
        for name, value in metrics.items():
            values_by_name[name].append(value)
            sizes_by_name[name].append(size)
    means = {}
    for name, values in values_by_name.items():
        if len(values) == 1:  # Weighting a single value could change its last bit.
            means[name] = values[0]
        else:
            means[name] = statistics.fmean(values, weights=sizes_by_name[name])
    return means


def _mean(values: Iterable[float | None]) -> float:
    """Return the mean of the values that are not None, or NaN if there are none."""
    numbers = [value for value in values if value is not None]
    if not numbers:
        return math.nan
    return sum(numbers) / len(numbers)


def _standard_deviation(values: Sequence[float]) -> float:
    """Return the sample standard deviation, which is taken to be 0 for one value and NaN for none."""
    if not values:
        return math.nan
    if len(values) == 1:
        return 0.0
    return statistics.stdev(values)
