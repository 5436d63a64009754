"""The reward of each completion: the weighted sum of everything that `--reward` names."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from treadle.data.sample import Example
from treadle.loop.state import State
from treadle.model.options import Quantization
from treadle.report import jsonl
from treadle.rollout.metrics import mean_of_logs
from treadle.rollout.rewards.built_in import ANSWER_COLUMNS
from treadle.rollout.rewards.calling import Caller
from treadle.rollout.rewards.function import Function, Inputs, Logs, first_value
from treadle.rollout.rewards.model import RewardModel
from treadle.rollout.rewards.spec import parse
from treadle.rollout.rewards.watchdog import Watchdog
from treadle.rollout.user_code import UserFiles

log = logging.getLogger(__name__)

# The trainer's own columns of metrics.jsonl.
_TAKEN = {
    *("step", "loss", "aux_loss", "grad_norm", "lr", "epoch", "samples", "skipped", "step_seconds", "flops"),
    *("tokens", "computed_tokens", "recomputed_tokens", "shared_tokens", "filler_tokens"),
    *("episode", "reward", "length", "truncated", "entropy", "kl", "clipped", "logprob_gap"),
    *(
        "equal_groups",
        "filtered",
        "replayed",
        "age",
        "age_max",
        "reward_std",
        "teacher_kl",
        "rollouts",
        "generated_tokens",
    ),
}
_TAKEN_GROUPS = ("eval/", "test/", "benchmark/", "time/", "speed/", "memory/", "critic/", "turns/")


@dataclass(frozen=True)
class RewardResult:
    """The rewards of one batch. Every list has one entry for each completion."""

    rewards: list[float | None]  # the weighted sum of the values given; None where no function gave one
    answers: list[Any]  # the rows' own
    by_function: dict[str, list[float | None]]  # before weighting
    metrics: dict[str, float]  # the mean of what functions passed to `log_metric`
    extras: dict[str, list[Any]]  # what they passed to `log_extra`

    @classmethod
    def of_none(cls, examples: Sequence[Example]) -> "RewardResult":
        """Where there is no `--reward`."""
        return cls([None] * len(examples), _answers(examples, ANSWER_COLUMNS), {}, {}, {})

    def filled(self, parts: Sequence[tuple[Sequence[int], "RewardResult"]]) -> "RewardResult":
        """This result, with each part's values at that part's places."""
        rewards, answers = list(self.rewards), list(self.answers)
        by_function, extras = (defaultdict[str, list[Any]](lambda: [None] * len(rewards)) for _ in range(2))
        for places, part in parts:
            columns = [(rewards, part.rewards), (answers, part.answers)]
            columns += [(by_function[name], values) for name, values in part.by_function.items()]
            for whole, values in columns + [(extras[name], values) for name, values in part.extras.items()]:
                for place, value in zip(places, values, strict=True):
                    whole[place] = value
        metrics = mean_of_logs([(len(places), part.metrics) for places, part in parts])
        return RewardResult(rewards, answers, dict(by_function), metrics, dict(extras))


class Rewards:
    """The functions and reward models of `spec`, the value of `--reward`. A call may take `timeout` seconds."""

    def __init__(
        self,
        spec: Any,
        files: UserFiles,
        *,
        timeout: float,
        device: Any,
        check_stop: Callable[[], None] = lambda: None,
        offload: bool = False,
        quantize: Quantization | None = None,
        commits: dict[str, str] | None = None,
        watchdog: Watchdog | None = None,
    ) -> None:
        """`commits` has the commit of each reward model on the hub, and gains those that it lacks."""
        settings = {"device": device, "check_stop": check_stop, "offload": offload, "quantize": quantize}
        self._terms = parse(spec, files, partial(RewardModel, **settings, commits={} if commits is None else commits))
        functions = (term.reward for term in self._terms.values() if isinstance(term.reward, Function))
        self._answer_columns = [*(name for function in functions for name in function.answers), *ANSWER_COLUMNS]
        self.has_model = any(isinstance(term.reward, RewardModel) for term in self._terms.values())
        self._caller = Caller(timeout, check_stop, watchdog or Watchdog())
        self._warn_once = cache(log.warning)

    def check(self, example: Example) -> None:
        """Refuse data that lacks a column which a reward needs."""
        for term in self._terms.values():
            if isinstance(term.reward, Function):
                term.reward.check(example)

    def score(
        self,
        examples: Sequence[Example],
        turns: Sequence[list[Any]],
        tokens: Sequence[list[int]],
        state: State,
        environments: Sequence[Any] = (),
    ) -> RewardResult:
        """Reward completions, each given by its example, the messages after its prompt, and its sampled tokens."""
        texts = [messages[-1]["content"] for messages in turns]
        inputs = Inputs(examples, texts, tokens, turns, state, environments or [None] * len(texts))
        logs = Logs()
        functions = {name: term.reward for name, term in self._terms.items() if isinstance(term.reward, Function)}
        values = self._caller.call_all(functions, inputs, logs)
        by_function = {
            name: values[name] if isinstance(reward, Function) else reward.score(examples, texts)
            for name, (reward, _) in self._terms.items()
        }
        weights = [term.weight for term in self._terms.values()]
        rewards = [_weighted_sum(row, weights) for row in zip(*by_function.values(), strict=True)]
        if all(reward is None for reward in rewards):
            self._warn_once("No reward gave a value for any completion of a batch, so nothing is learnt from it.")
        extras = {name: column for name, column in logs.extras.items() if len(column) == len(texts)}
        for name in logs.extras.keys() - extras.keys():
            self._warn_once(f"log_extra({name!r}, ...) is left out: it needs one value for each completion.")
        metrics = {_free_name(name): statistics.fmean(logged) for name, logged in logs.metrics.items()}
        return RewardResult(rewards, _answers(examples, self._answer_columns), by_function, metrics, extras)


def _answers(examples: Sequence[Example], columns: Sequence[str]) -> list[Any]:
    return [jsonl.plain(first_value(example.columns, columns)) for example in examples]


def _free_name(name: str) -> str:
    return f"logged/{name}" if name in _TAKEN or name.startswith(_TAKEN_GROUPS) else name


def _weighted_sum(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    given = [weight * value for weight, value in zip(weights, values, strict=True) if value is not None]
    return sum(given) if given else None
