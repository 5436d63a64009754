"""Help fits a screen, lists every flag and choice on request, and its examples parse."""

import shlex
from dataclasses import fields, is_dataclass

import pytest

from treadle.choices import choices_of
from treadle.cli.main import main
from treadle.cli.parsing import Parser
from treadle.cli.task_options import parse_options
from treadle.tasks.registry import TASKS


def shown(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    return capsys.readouterr().out


def parsed(task, *flags):
    return parse_options(TASKS[task], Parser(task), flags)[0]


def flag_types(kind, prefix="--"):
    for field in fields(kind):
        name = prefix + field.name
        if is_dataclass(field.type):
            yield from flag_types(field.type, f"{name}.")
        else:
            yield name, field.type


@pytest.mark.parametrize("task", TASKS)
def test_the_first_screen_has_an_example_and_the_rest_comes_on_request(capsys, task):
    short, whole = shown(capsys, task, "--help"), shown(capsys, task, "--help", "all")
    assert len(short.splitlines()) <= 32 and f"treadle {task} {TASKS[task].example}" in short
    assert parsed(task, *shlex.split(TASKS[task].example)).data.train
    for flag, kind in flag_types(TASKS[task]):
        assert f"  {flag} {'|'.join(choices_of(kind))}" in whole.replace("\n", " \n")
    assert {line.split()[0][:7] for line in shown(capsys, task, "-h", "lora").splitlines() if line[2] != " "} == {
        "--lora."
    }


def test_a_boolean_flag_alone_means_true_and_a_string_is_a_list_of_one():
    options = parsed(
        "grpo", "--compile", "--model", "m", "--data.shuffle", "false", "--rollout.stop", "</a>", "--offload"
    )
    assert (options.compile, options.data.shuffle, options.offload) == (True, False, True)
    assert options.rollout.stop == ["</a>"]
    assert parsed("grpo", "--model", "m", "--rollout.stop", "[a, b]").rollout.stop == ["a", "b"]
    export = Parser("export")
    export.add_argument("run")
    export.add_argument("--best", type=bool, default=False)
    assert export.parse(["--best", "runs/a"]).as_dict() == {"run": "runs/a", "best": True}
