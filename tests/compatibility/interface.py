"""What the user docs promise, as plain data: functions with their parameters, classes with their members, and flags.

At a release, record it with: python tests/compatibility/interface.py > tests/compatibility/released.json
"""

import contextlib
import dataclasses
import inspect
import json
from unittest import mock

import jsonargparse

import treadle
from treadle.cli.main import main

TASKS = ["pretrain", "sft", "dpo", "kto", "reward", "grpo", "ppo", "distill"]
TOOLS = ["inspect sft", "eval grpo", "plan sft", "verify sft", "demo", "generate", "serve", "export", "report"]
COMMANDS = [*TASKS, *TOOLS]

# The classes that users build, beside the options. They only receive the others.
BUILT_BY_USERS = {"Engine", "Generator", "Output"}

# The members that the docs show. Any other may change.
MEMBERS = {
    "Callback": "on_start after_step before_episode after_episode on_row on_event on_end state_dict load_state_dict",
    "Engine": "train eval run step zero_grad state_dict load_state_dict to_json",
    "Event": "kind step message",
    "Generator": "__call__",
    "Objective": "unit loss",
    "Output": "loss aux_loss metrics outputs labels",
    "Result": "folder step finished best_step metrics model",
    "Rollout": "episode group prompt_id prompt text reward truncated version prompt_tokens tokens logprobs extras "
    "versions observations temperature advantage answer turns calls images routing",
    "Schedule": "__call__",
    "Scores": "values targets sample index entropy from_logits by_sample",
    "State": "step updates skipped samples tokens epochs finished",
    "StepResult": "metrics",
    "TokenBatch": "token_count example_count examples samples columns",
    "Trainer": "record event stop finish",
}


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    return repr(value) if isinstance(value, str | int | float | tuple | list | dict | None) else "optional"


def signature(function, *, by_keyword=False):
    """Return each parameter's name, with how it is passed and its default."""
    found = {}
    for parameter in inspect.signature(function).parameters.values():
        passing = "KEYWORD_ONLY" if by_keyword else parameter.kind.name
        found[parameter.name] = f"{passing} {_default(parameter.default)}"
    return found


def _member(kind, name):
    """Return a method's signature, or an empty one for an attribute. It raises if the class has no such member."""
    if dataclasses.is_dataclass(kind) and name in {field.name for field in dataclasses.fields(kind)}:
        return {}
    member = inspect.getattr_static(kind, name)
    return signature(member) if inspect.isfunction(member) else {}


def names():
    """Return the signature of every documented function, class and member."""
    found = {}
    for name in treadle.__all__:
        public = getattr(treadle, name)
        is_options = name.endswith("Options") or hasattr(public, "task")
        if is_options:
            found[name] = signature(public, by_keyword=True)  # the docs never give options by position
        elif name in BUILT_BY_USERS or not isinstance(public, type):
            found[name] = signature(public)
        else:
            found[name] = {}
        for member in MEMBERS.get(name, "").split():
            found[f"{name}.{member}"] = _member(public, member)
    return found


def flags(command):
    """Return each flag of the command, with its default."""
    parsing = mock.patch.object(jsonargparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with parsing as parse, contextlib.suppress(SystemExit):
        main(command.split())
    actions = parse.call_args.args[0]._actions
    return {
        flag: _default(action.default) for action in actions for flag in action.option_strings if "help" not in flag
    }


if __name__ == "__main__":
    lines = {**names(), **{f"treadle {command}": flags(command) for command in COMMANDS}}
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in lines.items()) + "\n}")
