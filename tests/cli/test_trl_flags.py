import re
from pathlib import Path

import pytest

from treadle.cli.parsing import Parser
from treadle.cli.trl_flags import ANSWERS
from treadle.errors import InputError
from treadle.flags import declared_flags
from treadle.tasks.registry import GRPO, TASKS

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "from-trl.md").read_text()
FLAG = re.compile(r"--[\w.]*\w")
OURS = {f"--{name}" for task in TASKS.values() for name, _ in declared_flags(task)}
# For each setting in the page's tables of counterparts, the flags in its row.
ROWS = [
    (name, set(FLAG.findall(ours)))
    for theirs, ours in re.findall(r"^\| ([^|]+) \| ([^|]+) \|$", PAGE, re.MULTILINE)
    for name in re.findall(r"`([a-z][a-z0-9_]*)[`=]", theirs)
]


def test_every_answer_names_flags_that_exist():
    assert {flag for answer in ANSWERS.values() for flag in FLAG.findall(answer)} <= OURS


def test_the_pages_tables_are_found():
    assert len(ROWS) > 60


@pytest.fixture(scope="module")
def parser():
    parser = Parser("grpo")
    parser.add_class_arguments(GRPO)
    return parser


@pytest.mark.parametrize(("name", "flags"), ROWS, ids=[name for name, _ in ROWS])
def test_each_setting_on_the_page_gets_the_pages_answer_when_it_is_typed(parser, name, flags):
    with pytest.raises(InputError, match=r"from-trl\.md|Did you mean") as refusal:
        parser.parse_args([f"--{name}", "1"])
    assert not flags or flags & set(FLAG.findall(str(refusal.value)))
