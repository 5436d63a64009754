"""Defines a training step that waits in an episode's queue, and the form in which a checkpoint holds it."""

from dataclasses import dataclass
from typing import Any

from treadle.loop.state import Batch
from treadle.rollout.experience import ExperienceBatch
from treadle.rollout.rollout import Group
from treadle.rollout.rows import groups_from_rows, groups_to_rows


@dataclass(frozen=True, kw_only=True)
class QueuedStep:
    """A step whose advantages are known, and which waits for its turn to be trained on."""

    experience: ExperienceBatch
    batch: Batch  # Its `data` is None, and is made from the experience when the step's turn comes.
    first_pass: bool  # whether this is the first of the `--rollout.passes` over that experience
    new_groups: list[Group]  # the groups that no earlier step has trained on, which go into rollouts/
    filtered_groups: list[Group]  # the groups that dynamic sampling has dropped, which go into filtered/

    def to_state(self) -> dict[str, Any]:
        """Return the step as plain data and tensors."""
        experience = {
            "rollouts": groups_to_rows([self.experience.rollouts]),
            "columns": self.experience.columns,
            "metrics": self.experience.metrics,
        }
        return {
            "new": groups_to_rows(self.new_groups),
            "filtered": groups_to_rows(self.filtered_groups),
            "first": self.first_pass,
            "lesson": experience,  # This key is part of the names of the tensors in stored checkpoints.
            "batch": vars(self.batch),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "QueuedStep":
        """Return the step that `to_state` was called on."""
        experience = state["lesson"]
        [rollouts] = groups_from_rows(experience["rollouts"])
        return cls(
            experience=ExperienceBatch(
                rollouts=list(rollouts), columns=experience["columns"], metrics=experience["metrics"]
            ),
            batch=Batch(**state["batch"]),
            first_pass=state["first"],
            new_groups=groups_from_rows(state["new"]),
            filtered_groups=groups_from_rows(state["filtered"]),
        )
