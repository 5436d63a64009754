"""Generating new rollouts episode by episode, at most `max_staleness` episodes ahead of training.

An episode's prompts are fixed when it begins, and it ends when all of them have. So timing never decides what a step
trains on, and a resume only has to begin again the rollouts that the journal does not have.
"""

import statistics
from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Any

from treadle.data.loader.feed import Feed
from treadle.data.sample import Example
from treadle.rollout.actor import Actor, PendingGroups
from treadle.rollout.metrics import mean_of_logs, summarise
from treadle.rollout.options import RolloutOptions
from treadle.rollout.rollout import Group, StepGroups, informative, share_equal


@dataclass(frozen=True)
class _PromptRange:
    """Where an episode's prompts are in the feed."""

    cursor: dict[str, Any]
    epoch: int
    sizes: list[int]  # of its steps


class RolloutGenerator:
    """A `Collector` that takes prompts from the data, and has the actor generate their rollouts."""

    def __init__(self, feed: Feed, actor: Actor, options: RolloutOptions, sync_every: int = 1) -> None:
        self._feed, self._actor, self._options, self._sync_every = feed, actor, options, sync_every
        self._drawn: deque[_PromptRange] = deque()  # the episodes to come, in order
        self._started: deque[PendingGroups] = deque()  # those of them that have begun
        self._synced: int | None = None  # the episodes done by the sampler's weights
        self._first_steps: deque[int] = deque(maxlen=options.max_staleness + 1)  # of the recent episodes

    def collect(self, episode: int) -> list[StepGroups]:
        feed, actor, options = self._feed, self._actor, self._options
        self._first_steps.append(actor.state.step)
        if self._synced is None or episode - 1 - self._synced >= self._sync_every:
            actor.backend.sync_weights()
            self._synced = episode - 1
        last = self._synced + 1 + options.max_staleness
        while (coming := episode + len(self._started)) <= last and self._needs_another_episode():
            self._started.append(actor.start(self._prompts(), options.group_size, coming))
        drawn, (groups, logged) = self._drawn.popleft(), self._started.popleft()()
        wanted, logs = len(groups), [(len(groups), logged)]
        for _ in range(options.redraws):
            missing = wanted - sum(map(informative, groups))
            if missing and feed.epochs == drawn.epoch:
                more, logged = actor.start(feed.take(missing), options.group_size, episode, groups)()
                groups, logs = groups + more, [*logs, (len(more), logged)]
        metrics = mean_of_logs(logs) | actor.backend.metrics() | self._ages(groups)
        actor.backend.sleep()
        return self._split_into_steps(drawn, groups, metrics)

    def _needs_another_episode(self) -> bool:
        state, begun = self._actor.state, list(islice(self._drawn, len(self._started)))
        if not begun or len(self._drawn) > len(begun):
            return True
        if state.max_steps is None:
            return self._feed.epochs < (state.max_epochs or 1)
        return state.step + self._options.passes * sum(len(each.sizes) for each in begun) < state.max_steps

    def _prompts(self) -> list[Example]:
        feed, cursor, epoch = self._feed, self._feed.state_dict(), self._feed.epochs
        if len(self._drawn) > len(self._started):  # they were chosen before a resume
            drawn = self._drawn[len(self._started)]
            feed.load_state_dict(drawn.cursor)
            prompts = feed.take(sum(drawn.sizes))
            feed.load_state_dict(cursor)
            return prompts
        batches: list[list[Example]] = []
        while len(batches) < self._options.steps_per_episode and feed.epochs == epoch:
            batches.append(feed.next())
        self._drawn.append(_PromptRange(cursor, epoch, [len(batch) for batch in batches]))
        return [prompt for batch in batches for prompt in batch]

    def _ages(self, groups: list[Group]) -> dict[str, float]:
        """How many episodes old the weights are that sampled these rollouts."""
        if not self._options.max_staleness:
            return {}
        ages = [sum(start > rollout.version for start in self._first_steps) for group in groups for rollout in group]
        return {"age": statistics.fmean(ages), "age_max": max(ages)}

    def _split_into_steps(
        self, drawn: _PromptRange, groups: list[Group], metrics: dict[str, float]
    ) -> list[StepGroups]:
        filtering = bool(self._options.redraws)
        kept = [group for group in groups if informative(group) or not filtering]
        rest = iter(kept)
        steps = [step for size in drawn.sizes if (step := list(islice(rest, size)))] or [[]]
        epochs = self._drawn[0].epoch if self._drawn else self._feed.epochs
        result: list[StepGroups] = []
        for step in steps:
            # The reward of the kept groups alone would not show how well the policy does.
            measured = summarise(groups if filtering else step)
            if filtering:
                measured["equal_groups"] = measured["filtered"] = share_equal(groups)
            elif self._options.only:
                measured["equal_groups"] = share_equal(step)
            dropped = [group for group in groups if not informative(group)] if filtering and not result else []
            result.append(StepGroups(step, epochs if step is steps[-1] else drawn.epoch, metrics | measured, dropped))
        return result

    def steps_in(self, epochs: int) -> int | None:
        return self._feed.steps_in(epochs)

    def state_dict(self) -> dict[str, Any]:
        drawn = [vars(each) for each in self._drawn]
        return {"feed": self._feed.state_dict(), "drawn": drawn, "first_steps": list(self._first_steps)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._actor.backend.cancel()
        self._feed.load_state_dict(state["feed"])
        self._first_steps = deque(state["first_steps"], self._first_steps.maxlen)
        self._drawn, self._started, self._synced = deque(_PromptRange(**each) for each in state["drawn"]), deque(), None
