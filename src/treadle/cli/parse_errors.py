"""Rewrites jsonargparse's error messages, which speak of Python's types, as one line that says what to type."""

import difflib
import re
from typing import NamedTuple

from treadle.cli import axolotl_unsloth_flags, trl_flags

# These are the answers for other trainers' settings, by the page that lists them.
_ANSWERS_BY_PAGE = {
    "docs/reference/from-trl.md": trl_flags.ANSWERS,
    "docs/reference/from-axolotl-unsloth.md": axolotl_unsloth_flags.ANSWERS,
}

# Each of these matches one of jsonargparse's messages.
_UNKNOWN_FLAG = re.compile(r"[Uu]nrecognized arguments: (?P<flag>--[\w.-]+)")
_UNKNOWN_CONFIG_KEY = re.compile(r"(?:Group '(?P<group>\w+)' does not accept o|O)ption '(?P<key>[\w.-]+)'")
_VALUE_FOR_GROUP = re.compile(r"""(?:Parser key "|--)(?P<group>\w+)"?: Unable to load config""")
_WRONG_VALUE = re.compile(r'Parser key "(?P<name>[\w.]+)": (?P<complaint>.*?)(?:Given|Got) value: (?P<value>.*)')
_STRAY_WORDS = re.compile(r"[Uu]nrecognized arguments: (?P<words>[^-].*)")
_PARSER_KEY = re.compile(r'Parser key "([\w.]+)":')

# For a pattern of Python's type names, this says what the user must type. The first pattern that matches is used.
_TYPES_IN_WORDS = {
    "dict": "a mapping such as '{key: value}', with a space after each colon",
    "list|tuple": "a list such as [a, b]",
    "bool": "true or false",
    "float": "a number",
    "int": "a whole number",
    "str": "text",
}


def explain_parse_error(message: str, *, command: str, flags: list[str]) -> str:
    """Return treadle's wording of an error of jsonargparse. `flags` are all that the command takes."""
    one_line = " ".join(message.split())
    return _PARSER_KEY.sub(r"--\1:", _reword(one_line, command, flags))


def explain_foreign_keys(keys: list[str], *, file: str, command: str) -> str | None:
    """Return one message for all of a file's unknown `keys`, if there are several and any is another trainer's."""
    hints = {key: _hint_for(key) for key in keys}
    pages = sorted({hint.page for hint in hints.values() if hint})
    if len(keys) < 2 or not pages:
        return None
    lines = [f"{file} has keys that are not settings of {command}. See {' and '.join(pages)}."]
    for key, hint in hints.items():
        answer = hint.answer if hint else f"See {command} --help."
        lines.append(f"  {key}: {answer}")
    return "\n".join(lines)


def advice_on_foreign_setting(name: str) -> str | None:
    """Return what to type for another trainer's setting, or None if the name is none that is known."""
    hint = _hint_for(name)
    return hint.advice if hint else None


class _Hint(NamedTuple):
    answer: str
    page: str

    @property
    def advice(self) -> str:
        return f"{self.answer} See {self.page}."


def _hint_for(name: str) -> _Hint | None:
    """Return the hint for another trainer's setting, or None if the name is none that is known."""
    setting = name.replace("-", "_")
    for page, answers in _ANSWERS_BY_PAGE.items():
        if setting in answers:
            return _Hint(answer=answers[setting], page=page)
    return None


def _hint_in_group(group: str, name: str) -> _Hint | None:
    """Return the hint for another trainer's setting that was put into the right group, as in `--lora.use_dora`."""
    hint = _hint_for(name)
    if hint and f"--{group}." in hint.answer:
        return hint
    return None


def _reword(message: str, command: str, flags: list[str]) -> str:
    """Return the message in other words if it is one of those that are known here, and otherwise as it is."""
    if found := _UNKNOWN_FLAG.search(message):
        flag = found["flag"]
        return f"{flag} is not a flag of {command}. {_advice(flag, command, flags)}"
    if found := _STRAY_WORDS.search(message):
        return (
            f"{found['words']!r} belongs to no flag. Put quotes around a value that has spaces, and write several "
            "values as one list, such as '[a, b]'."
        )
    if found := _UNKNOWN_CONFIG_KEY.search(message):
        key = found["key"]
        if found["group"]:
            key = f"{found['group']}.{key}"
        advice = _advice(f"--{key}", command, flags).replace("mean --", "mean ")  # a key in a file has no dashes
        return f"{key} is not a setting of {command}. {advice}"
    if found := _VALUE_FOR_GROUP.match(message):
        flag = f"--{found['group']}"
        return f"{flag} is a group of flags. {_advice(flag, command, flags)}"
    if found := _WRONG_VALUE.search(message):
        _, _, value = found["value"].rpartition("value: ")  # a union's error repeats the value for each member
        return f"--{found['name']} takes {_expected_value(found['complaint'])}, not {value!r}."
    return message


def _advice(typed: str, command: str, flags: list[str]) -> str:
    """Return a sentence that points from a flag which cannot be used to what was probably meant."""
    name = typed.removeprefix("--")
    first_part, dot, name_in_group = name.partition(".")
    is_in_our_group = dot and any(flag.startswith(f"--{first_part}.") for flag in flags)
    if is_in_our_group:
        hint = _hint_in_group(first_part, name_in_group)
    else:
        hint = _hint_for(first_part)  # A setting may be a mapping, as `special_tokens` is.
    if hint:
        return hint.advice
    if any(flag.startswith(f"{typed}.") for flag in flags):
        return f"See {command} --help {name}."
    # A flag that was typed without its group, such as --lr, is nearest to the one that ends that way.
    similar = [flag for flag in flags if flag.endswith(f".{name}")]
    if not similar:
        similar = difflib.get_close_matches(typed, flags, n=1)
    if similar:
        return f"Did you mean {similar[0]}?"
    return f"See {command} --help."


def _expected_value(complaint: str) -> str:
    """Return in words what a flag takes, from a complaint of jsonargparse that names Python's types."""
    for detail in ("Errors:", "Given value type"):  # the types that follow these words are not the expected ones
        complaint = complaint.partition(detail)[0]
    literal = re.search(r"Literal\[(.*?)\]", complaint)
    if literal:
        choices = literal[1].replace("'", "")
        return f"one of {choices}"
    for type_names, words in _TYPES_IN_WORDS.items():
        if re.search(rf"\b({type_names})\b", complaint, re.IGNORECASE):
            return words
    return "another value"
