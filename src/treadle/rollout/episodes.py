"""The batches of RL. An episode generates the rollouts for one or more steps, whose batches then wait in a queue."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from treadle.loop.callback import Callback, StepResult
from treadle.loop.state import Batch, State
from treadle.model.forward.micro_batcher import ObjectiveBatch
from treadle.model.objective import Objective, TokenBatch
from treadle.rollout import files
from treadle.rollout.options import RolloutOptions
from treadle.rollout.replay import Replay
from treadle.rollout.rollout import Collector, Group, Rollout, pack, unpack

if TYPE_CHECKING:
    from treadle.loop.trainer import Trainer


@dataclass(frozen=True)
class ExperienceBatch:
    """A step's rollouts as an objective needs them, with columns such as the advantage."""

    rollouts: list[Rollout]  # those that have a gradient
    columns: dict[str, Tensor]  # an entry for each of their tokens
    metrics: dict[str, float]


_NO_EXPERIENCE = ExperienceBatch([], {}, {})


class Algorithm(Protocol):
    """What differs between GRPO and PPO: the advantages and the objectives."""

    objectives: Mapping[str, Objective]
    rewarded: bool  # false in distillation, whose rollouts have no rewards and no advantages

    def prepare(self, groups: Sequence[Group], *, at_once: bool) -> ExperienceBatch:
        """Compute a step's advantages as its episode begins. `at_once` says that no update comes before that step."""


@dataclass(frozen=True)
class _Queued:
    """A step that waits to be trained on. Checkpoints hold its experience under the key "lesson"."""

    new: list[Group]  # those that no earlier step has trained on
    filtered: list[Group]
    first: bool  # whether this is the first of `--rollout.passes`
    experience: ExperienceBatch
    batch: Batch  # all but its data

    def pack(self) -> dict[str, Any]:
        experience = vars(self.experience) | {"rollouts": pack([self.experience.rollouts])}
        groups = {"new": pack(self.new), "filtered": pack(self.filtered)}
        return {**groups, "first": self.first, "lesson": experience, "batch": vars(self.batch)}

    @classmethod
    def unpack(cls, state: dict[str, Any]) -> _Queued:
        experience = ExperienceBatch(**state["lesson"] | {"rollouts": unpack(state["lesson"]["rollouts"])[0]})
        return cls(unpack(state["new"]), unpack(state["filtered"]), state["first"], experience, Batch(**state["batch"]))


@dataclass
class Episodes:
    """The loop's source of batches in RL. When its queue is empty, it runs an episode."""

    collector: Collector
    algorithm: Algorithm
    replay: Replay
    options: RolloutOptions
    state: State
    hooks: Sequence[Callback]
    before_training: Callable[[], None]

    def __post_init__(self) -> None:
        self.episode = 0
        self.unwritten: _Queued | None = None  # the latest step, until its rollouts are in their files
        self._queue: list[_Queued] = []

    def next(self) -> Batch:
        if not self._queue:
            self._queue = self._run_episode()
        queued = self._queue.pop(0)
        self.unwritten = replace(queued, experience=_NO_EXPERIENCE) if queued.first else None
        self.before_training()
        rollouts, columns = queued.experience.rollouts, queued.experience.columns
        # The gap between sampler and trainer shows only where the weights have not moved since.
        current = torch.tensor([r.version == self.state.step for r in rollouts for _ in r.tokens])
        if current.any():
            columns = columns | {"gap_weight": current / current.sum()}
        batch = replace(TokenBatch.of([rollout.example() for rollout in rollouts]), columns=columns)
        return replace(queued.batch, data=ObjectiveBatch(batch, self.algorithm.objectives))

    def _run_episode(self) -> list[_Queued]:
        self.episode += 1
        for hook in self.hooks:
            hook.before_episode(self.episode)
        steps = self.collector.collect(self.episode)
        new = [group for step in steps for group in step.groups]
        for hook in self.hooks:
            hook.after_episode(self.episode, new)
        queue = []
        for number, step in enumerate(steps):
            old = self.replay.sample(len(step.groups), self.episode, number)
            groups = [*step.groups, *old]
            at_once = number == 0 and self.options.passes == 1
            experience = _NO_EXPERIENCE
            if not self.options.only:
                experience = self.algorithm.prepare(groups, at_once=at_once)
            # The collector's figures come last, because it has also seen the groups that it filtered out.
            metrics = {"episode": self.episode, **experience.metrics, **step.metrics, **self._counts([])}
            if not self.algorithm.rewarded:
                metrics = {name: value for name, value in metrics.items() if "reward" not in name}
            metrics |= {"replayed": len(old)} if old else {}
            tokens = sum(rollout.length for group in groups for rollout in group)
            batch = Batch(None, [group[0].prompt_id for group in groups], self.state.epochs, tokens, metrics)
            queue.append(
                _Queued(self._with_advantages(step.groups, experience), step.filtered, True, experience, batch)
            )
        self.replay.add(self.episode, new)
        queue += [replace(queued, new=[], filtered=[], first=False) for queued in queue] * (self.options.passes - 1)
        counts = self._counts([*new, *(group for step in steps for group in step.filtered)])
        queue[0] = replace(queue[0], batch=replace(queue[0].batch, metrics=queue[0].batch.metrics | counts))
        queue[-1] = replace(queue[-1], batch=replace(queue[-1].batch, epochs=steps[-1].epochs))
        return queue

    def _counts(self, groups: Sequence[Group]) -> dict[str, float]:
        """What an episode has produced. Only its first step counts it, so that the sums over a run are right."""
        tokens = 0 if self.options.saved else sum(len(rollout.tokens) for group in groups for rollout in group)
        return {"rollouts": sum(map(len, groups)), "generated_tokens": tokens}

    def _with_advantages(self, groups: Sequence[Group], experience: ExperienceBatch) -> list[Group]:
        """The groups as their file shows them."""
        if not self.algorithm.rewarded:
            return list(groups)
        lengths = [len(rollout.tokens) for rollout in experience.rollouts]
        parts = experience.columns["advantage"].double().split(lengths) if lengths else ()
        trained = {id(rollout): part.mean().item() for rollout, part in zip(experience.rollouts, parts, strict=True)}

        def advantage(rollout: Rollout) -> float | None:
            masked = self.options.only or (rollout.truncated and self.options.mask_truncated)
            # An advantage of 0 gives no gradient, so the experience need not have that rollout.
            return None if masked or rollout.reward is None else trained.get(id(rollout), 0.0)

        return [[replace(rollout, advantage=advantage(rollout)) for rollout in group] for group in groups]

    def state_dict(self) -> dict[str, Any]:
        return {
            "episode": self.episode,
            "queue": [queued.pack() for queued in self._queue],
            "unwritten": self.unwritten and self.unwritten.pack(),
            "collector": self.collector.state_dict(),
            "replay": self.replay.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.episode, self._queue = state["episode"], [_Queued.unpack(queued) for queued in state["queue"]]
        self.unwritten = _Queued.unpack(state["unwritten"]) if state["unwritten"] else None
        self.collector.load_state_dict(state["collector"])
        self.replay.load_state_dict(state["replay"])


class RolloutFiles(Callback):
    """Writes each rollout once, at the first step that trains on it. After a failed write, the resume does."""

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes

    def on_start(self, trainer: Trainer) -> None:
        self._folder = trainer.folder
        files.forget_after(self._folder, trainer.state.step)

    def after_step(self, state: State, result: StepResult) -> None:
        if queued := self._episodes.unwritten:
            files.write_step(self._folder, self._episodes.episode, state.step, queued.new)
            if queued.filtered:
                files.write_step(self._folder, self._episodes.episode, state.step, queued.filtered, files.FILTERED)
            self._episodes.unwritten = None
