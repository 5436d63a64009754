"""What the command's parser checks, for options that are made in Python."""

from dataclasses import fields, is_dataclass
from typing import Any, Literal, get_args, get_origin

from treadle.errors import require


def check_choices(options: Any, prefix: str = "") -> None:
    """Refuse a value that is none of its field's choices, and a group of options that is not of its class."""
    for field in fields(options):
        kind: Any = field.type
        value, flag = getattr(options, field.name), f"{prefix}{field.name}"
        if isinstance(kind, type) and is_dataclass(kind):
            require(isinstance(value, kind), f"{flag} takes a treadle.{kind.__name__}, not a {type(value).__name__}.")
            check_choices(value, f"{flag}.")
        kinds = (kind, *get_args(kind))
        choices = [choice for each in kinds if get_origin(each) is Literal for choice in get_args(each)]
        if choices and not (value is None and type(None) in kinds):
            require(value in choices, f"--{flag} takes one of {', '.join(choices)}, not {value!r}.")
