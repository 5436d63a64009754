"""Computes the reward of each completion, which is the weighted sum of everything that `--reward` names."""

import logging
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import torch

from treadle.data.formats.messages import Message
from treadle.data.sample import Example
from treadle.loop.state import State
from treadle.model.options import Quantization
from treadle.report import jsonl
from treadle.rollout.metrics import mean_of_logs
from treadle.rollout.options import JudgeOptions
from treadle.rollout.rewards.built_in import ANSWER_COLUMNS
from treadle.rollout.rewards.calling import RewardCaller
from treadle.rollout.rewards.function import RewardBatch, RewardFunction, RewardLogs, first_value
from treadle.rollout.rewards.judge.journal import VerdictJournal
from treadle.rollout.rewards.judge.loading import load_judge
from treadle.rollout.rewards.judge.reward import Judge, Sampled
from treadle.rollout.rewards.model import FrozenRewardModel
from treadle.rollout.rewards.spec import parse_rewards
from treadle.rollout.sandbox.options import SandboxOptions
from treadle.rollout.user_code import UserFiles

T = TypeVar("T")

log = logging.getLogger(__name__)

# The trainer writes these columns of metrics.jsonl itself, so a reward function's metric may not take their names.
_TRAINER_METRICS = {
    *("step", "loss", "aux_loss", "grad_norm", "lr", "epoch", "samples", "skipped", "step_seconds", "flops"),
    *("tokens", "computed_tokens", "recomputed_tokens", "shared_tokens", "filler_tokens", "generated_tokens"),
    *("episode", "reward", "reward_std", "length", "truncated", "entropy", "kl", "teacher_kl", "clipped"),
    *("logprob_gap", "equal_groups", "filtered", "replayed", "age", "age_max", "rollouts", "left_out", "failed"),
    *("settled_prompts", "skipped_prompts"),
}
_TRAINER_METRIC_PREFIXES = ("eval/", "test/", "benchmark/", "time/", "speed/", "memory/", "critic/", "turns/")


@dataclass(frozen=True)
class RewardResult:
    """The rewards of one batch. Every list has one entry for each completion."""

    rewards: list[float | None]  # the weighted sum of the values given, or None where no function gave one
    answers: list[object]  # the answer in the completion's row of the data
    by_function: dict[str, list[float | None]]  # each reward's values before weighting
    metrics: dict[str, float]  # the mean of what functions passed to `log_metric`
    extras: dict[str, list[Any]]  # what functions passed to `log_extra`, which may be of any type

    @classmethod
    def of_none(cls, examples: Sequence[Example]) -> "RewardResult":
        """Return a result in which no completion has a reward."""
        return cls(
            rewards=[None] * len(examples),
            answers=_answers(examples, ANSWER_COLUMNS),
            by_function={},
            metrics={},
            extras={},
        )

    @classmethod
    def concatenated(cls, results: Sequence["RewardResult"]) -> "RewardResult":
        """Return one result for the completions of all these batches, in order."""
        parts = []
        count = 0
        for result in results:
            indices = range(count, count + len(result.rewards))
            parts.append((indices, result))
            count = indices.stop
        unscored = cls(rewards=[None] * count, answers=[None] * count, by_function={}, metrics={}, extras={})
        return unscored.filled(parts)

    def filled(self, parts: Sequence[tuple[Sequence[int], "RewardResult"]]) -> "RewardResult":
        """Return a result of this size that merges the parts. Each part comes with its completions' indices."""
        rewards = list(self.rewards)
        answers = list(self.answers)
        by_function: dict[str, list[float | None]] = {}
        extras: dict[str, list[object]] = {}
        sizes_and_metrics = []
        for indices, part in parts:
            _scatter(part.rewards, indices, into=rewards)
            _scatter(part.answers, indices, into=answers)
            for name, values in part.by_function.items():
                by_function.setdefault(name, [None] * len(rewards))
                _scatter(values, indices, into=by_function[name])
            for name, logged in part.extras.items():
                extras.setdefault(name, [None] * len(rewards))
                _scatter(logged, indices, into=extras[name])
            sizes_and_metrics.append((len(indices), part.metrics))
        metrics = mean_of_logs(sizes_and_metrics)
        return RewardResult(rewards=rewards, answers=answers, by_function=by_function, metrics=metrics, extras=extras)


class Rewards:
    """Scores completions with the functions, reward models and judges that `spec`, the value of `--reward`, names.

    One call of a function may take `timeout` seconds. `commits` holds the pinned commit of each reward model on the
    hub, and the commit of a model that is not yet pinned is added to it. Judges keep their verdicts in `verdicts`.
    """

    def __init__(
        self,
        spec: object,
        files: UserFiles,
        *,
        timeout: float,
        device: torch.device | str,
        check_stop: Callable[[], None] = lambda: None,
        offload: bool = False,
        quantize: Quantization | None = None,
        commits: dict[str, str] | None = None,
        dtype: torch.dtype = torch.float32,
        judge: JudgeOptions | None = None,
        verdicts: VerdictJournal | None = None,
        sandbox: SandboxOptions | None = None,
    ) -> None:
        if commits is None:
            commits = {}
        load_model = partial(
            FrozenRewardModel,
            device=torch.device(device),
            check_stop=check_stop,
            offload=offload,
            quantization=quantize,
            commits=commits,
            dtype=dtype,
        )
        load_this_judge = partial(
            load_judge,
            options=judge or JudgeOptions(),
            journal=verdicts or VerdictJournal(),
            timeout=timeout,
            device=torch.device(device),
            dtype=dtype,
            check_stop=check_stop,
            offload=offload,
            commits=commits,
        )
        self._terms = parse_rewards(spec, files, load_model, load_this_judge, sandbox or SandboxOptions())
        self.has_model = any(isinstance(term.reward, FrozenRewardModel) for term in self._terms.values())

        self._functions: dict[str, RewardFunction] = {}
        self.judges: dict[str, Judge] = {}
        self._answer_columns: list[str] = []
        for name, term in self._terms.items():
            if isinstance(term.reward, RewardFunction):
                self._functions[name] = term.reward
                self._answer_columns.extend(term.reward.answer_columns)
            elif isinstance(term.reward, Judge):
                self.judges[name] = term.reward
                self._answer_columns.extend(term.reward.answer_columns)
        self._answer_columns.extend(ANSWER_COLUMNS)

        self._caller = RewardCaller(timeout=timeout, check_stop=check_stop)
        self._warn_once = cache(log.warning)

    def check(self, example: Example) -> None:
        """Refuse data that lacks a column which a reward needs."""
        for function in self._functions.values():
            function.check(example)
        for judge in self.judges.values():
            judge.check(example)

    def check_every_row(self, examples: Sequence[Example]) -> None:
        """Refuse data with a row that a reward cannot use. Rows are read only for a reward that has such a check."""
        for function in self._functions.values():
            if function.check_row is not None:
                for example in examples:
                    function.check_row(example)

    def try_functions(self, example: Example, reply: str, tokens: list[int], state: State) -> None:
        """Call each function on one reply, so that a faulty one raises its error now. No model or judge is asked."""
        turns = [[{"role": "assistant", "content": reply}]]
        batch = RewardBatch(
            examples=[example], texts=[reply], tokens=[tokens], turns=turns, state=state, environments=[None]
        )
        self._caller.call_all(self._functions, batch, RewardLogs())

    def score(
        self,
        examples: Sequence[Example],
        turns: Sequence[list[Message]],
        tokens: Sequence[list[int]],
        state: State,
        environments: Sequence[object] = (),
        sampled: Sampled | None = None,
    ) -> RewardResult:
        """Reward completions, each given by its example, the messages after its prompt, and its sampled tokens."""
        batch = RewardBatch(
            examples=examples,
            texts=[messages[-1]["content"] for messages in turns],
            tokens=tokens,
            turns=turns,
            state=state,
            environments=environments or [None] * len(turns),
        )
        logs = RewardLogs()
        by_function = self._unweighted_rewards(batch, sampled or Sampled.alone(len(turns)), logs)

        weights = [term.weight for term in self._terms.values()]
        rewards = [_weighted_sum(values, weights) for values in zip(*by_function.values(), strict=True)]
        if all(reward is None for reward in rewards):
            self._warn_once("No reward gave a value for any completion of a batch, so nothing is learnt from it.")

        return RewardResult(
            rewards=rewards,
            answers=_answers(examples, self._answer_columns),
            by_function=by_function,
            metrics={_metric_name(name): statistics.fmean(values) for name, values in logs.metrics.items()},
            extras=self._complete_extras(logs, completion_count=len(turns)),
        )

    def _unweighted_rewards(
        self, batch: RewardBatch, sampled: Sampled, logs: RewardLogs
    ) -> dict[str, list[float | None]]:
        """Run the functions and then the models, and return their values in the order of `--reward`."""
        function_values = self._caller.call_all(self._functions, batch, logs)
        values = {}
        for name, term in self._terms.items():
            if isinstance(term.reward, FrozenRewardModel):
                values[name] = term.reward.score(batch.examples, batch.texts)
            elif isinstance(term.reward, Judge):
                judgement = term.reward.score(batch, sampled)
                values[name] = judgement.rewards
                logs.log_extra(f"reason/{name}", judgement.reasons)
            else:
                values[name] = function_values[name]
        return values

    def _complete_extras(self, logs: RewardLogs, completion_count: int) -> dict[str, list[object]]:
        """Return the columns of `log_extra` that have one value for each completion, and warn of the others."""
        extras = {}
        for name, values in logs.extras.items():
            if len(values) == completion_count:
                extras[name] = values
            else:
                self._warn_once(f"log_extra({name!r}, ...) is left out: it needs one value for each completion.")
        return extras


def _scatter(values: Sequence[T], indices: Sequence[int], *, into: list[T]) -> None:
    for index, value in zip(indices, values, strict=True):
        into[index] = value


def _answers(examples: Sequence[Example], columns: Sequence[str]) -> list[object]:
    """Return each example's answer from the first of the columns that has one, in a form that JSON can hold."""
    return [jsonl.plain(first_value(example.columns, columns)) for example in examples]


def _metric_name(name: str) -> str:
    """Return the name under which a function's metric is logged, which is never one of the trainer's own."""
    if name in _TRAINER_METRICS or name.startswith(_TRAINER_METRIC_PREFIXES):
        return f"logged/{name}"
    return name


def _weighted_sum(values: Sequence[float | None], weights: Sequence[float]) -> float | None:
    """Return the weighted sum of the values that are not None, or None if all are."""
    terms = []
    for value, weight in zip(values, weights, strict=True):
        if value is not None:
            terms.append(weight * value)
    if not terms:
        return None
    return sum(terms)
