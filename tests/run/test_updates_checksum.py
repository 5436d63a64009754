"""A stored journal is found by a checksum of the settings, which a new flag may change only when it is set."""

from dataclasses import dataclass, field

import pytest

from treadle import GRPO
from treadle.flags import identity_of, option
from treadle.run.settings import updates_checksum


@dataclass
class NewGroup:
    size: int = 3
    factors: dict = option({"a": 1})


@dataclass(kw_only=True)
class LaterGRPO(GRPO):
    """The task as a later version might have it."""

    flavour: str = option("plain", identity=str)
    new: NewGroup = field(default_factory=NewGroup)


def checksum(options):
    return updates_checksum(options, identity_of(options))


def test_flags_of_a_later_version_leave_the_checksum_alone_while_they_are_unset():
    assert checksum(LaterGRPO(model="m")) == checksum(GRPO(model="m"))


@pytest.mark.parametrize(
    "change", [{"flavour": "other"}, {"new": NewGroup(size=4)}, {"new": NewGroup(factors={})}, {"batch_size": 9}]
)
def test_any_flag_that_is_set_changes_the_checksum(change):
    assert checksum(LaterGRPO(model="m", **change)) != checksum(GRPO(model="m"))
