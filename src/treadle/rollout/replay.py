"""The replay buffer, with which a step also trains on groups from earlier episodes."""

from collections.abc import Callable, Sequence
from itertools import chain
from random import Random
from typing import Any

from treadle.distributed.ranks import Ranks
from treadle.errors import TreadleError
from treadle.rollout.options import ReplayOptions
from treadle.rollout.rollout import Group
from treadle.rollout.rows import groups_from_rows, groups_to_rows
from treadle.rollout.user_code import UserFiles
from treadle.seeds import derive_seed

# `--replay.pick` has this signature. It is given the buffer's groups, how many to return, and its source of randomness.
Pick = Callable[[list[Group], int, Random], Sequence[Group]]


def _pick_uniformly(groups: list[Group], count: int, random: Random) -> list[Group]:
    return random.sample(groups, min(count, len(groups)))


class Replay:
    """Keeps the groups of the last `--replay.episodes` episodes."""

    def __init__(self, options: ReplayOptions, *, seed: int, ranks: Ranks, files: UserFiles) -> None:
        self._options = options
        self._seed = seed
        self._ranks = ranks
        self._pick: Pick = files.load(options.pick or _pick_uniformly, "--replay.pick")
        self._episodes: list[list[Group]] = []

    def sample(self, *, new_group_count: int, episode: int, step_index: int) -> list[Group]:
        """Return the old groups that one of an episode's steps trains on, beside its new ones."""
        groups = list(chain.from_iterable(self._episodes))
        if not groups or not self._options.episodes:
            return []
        count = self._options.groups or new_group_count
        random = Random(derive_seed(self._seed, "replay", episode, step_index))
        indices = self._ranks.run_on_first(lambda: self._picked_indices(groups, count, random))
        return [groups[index] for index in indices]

    def _picked_indices(self, groups: list[Group], count: int, random: Random) -> list[int]:
        """Return the indices of the groups that `--replay.pick` chooses. These are cheap to send to the other ranks."""
        index_by_identity = {id(group): index for index, group in enumerate(groups)}
        picked = self._pick(list(groups), count, random)
        if not isinstance(picked, Sequence) or not all(id(group) in index_by_identity for group in picked):
            raise TreadleError("The --replay.pick function must return a list of the groups that it was given.")
        return [index_by_identity[id(group)] for group in picked]

    def add(self, episode: int, groups: list[Group]) -> None:
        """Add an episode's new groups to the buffer, and drop the oldest episode if the buffer is full."""
        capacity = self._options.episodes
        if capacity and episode >= self._options.start:
            self._episodes.append(groups)
            self._episodes = self._episodes[-capacity:]

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": [groups_to_rows(groups) for groups in self._episodes]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._episodes = [groups_from_rows(rows) for rows in state["episodes"]]
