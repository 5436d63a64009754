import re
from pathlib import Path

import pytest

from treadle.cli import trl_flags
from treadle.cli.axolotl_unsloth_flags import ANSWERS
from treadle.cli.parsing import Parser
from treadle.cli.task_options import parse_options
from treadle.errors import InputError
from treadle.flags import declared_flags
from treadle.tasks.registry import SFT, TASKS

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "from-axolotl-unsloth.md").read_text()
FLAG = re.compile(r"--[\w.]*\w")
OURS = {f"--{name}" for task in TASKS.values() for name, _ in declared_flags(task)}


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        parse_options(SFT, Parser("sft"), arguments)
    return str(caught.value)


def test_the_page_and_the_hints_have_the_same_settings_and_agree_on_flags_that_exist():
    rows = {}
    for theirs, ours in re.findall(r"^\| (`[^|]+) \| ([^|]+) \|$", PAGE, re.MULTILINE):
        rows |= {name: set(FLAG.findall(ours)) for name in re.findall(r"`(\w+)`", theirs)}
    assert rows.keys() == ANSWERS.keys()
    assert not ANSWERS.keys() & trl_flags.ANSWERS.keys()
    for name, answer in ANSWERS.items():
        assert set(FLAG.findall(answer)) <= rows[name] <= OURS, name


def test_a_setting_gets_its_hint_as_a_flag_and_as_a_key(tmp_path):
    assert "that is --data.max_length. See docs/reference/from-axolotl-unsloth.md" in refusal("--sequence-len", "9")
    assert "that is --lora.rank." in refusal("--r", "16")
    for text, hint in [("evals_per_epoch: 4", "--eval.every_epochs"), ("special_tokens: {pad_token: x}", "pad token")]:
        (tmp_path / "job.yaml").write_text(text)
        assert hint in refusal("--config", str(tmp_path / "job.yaml"))


def test_a_whole_axolotl_file_gets_a_hint_for_every_key_at_once(tmp_path):
    text = PAGE.partition("```text\n")[2].partition("```")[0]
    (tmp_path / "job.yaml").write_text(text + "seed: 1\nfsdp:\ntf32: true\n")
    lines = refusal("--config", str(tmp_path / "job.yaml")).splitlines()[1:]
    assert [line.split(":")[0].strip() for line in lines] == [*re.findall(r"^\w+", text, re.MULTILINE), "fsdp", "tf32"]
    assert [line for line in lines if "--help" in line] == lines[-1:]
