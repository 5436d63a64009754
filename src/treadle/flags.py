"""Lets an option's dataclass field declare what else the flag affects: the token cache, a resume or config.yaml.

A flag that acts only in some runs must also have a line in tasks/needs.py, so that it is refused in the others.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")
Options = TypeVar("Options", bound="DataclassInstance")


@dataclass(frozen=True)
class Effects:
    """What a flag affects beyond the code that reads it. A field that is declared without `option` has no effects."""

    # This is set if the value may name local files, which config.yaml stores as absolute paths. "path" is a string or
    # a list of them, "sources" may also be a mapping, and "data" may also be rows, which are described and not stored.
    holds: Literal["path", "sources", "data"] | None = None
    # These values are never taken for paths, even where a file has that name.
    names: tuple[str, ...] = ()
    # The flag changes the tokens, so it is part of the token cache's key.
    token_cache: bool = False
    # This is set if a resume may not change the flag. It turns the value into the text that checkpoints store.
    identity: Callable[[Any], str] | None = None
    # The flag has no effect on plain text, so `token_cache` and `identity` do not apply in pretraining.
    chat_only: bool = False
    # The value is text for the model, so config.yaml keeps any part of it that looks like a secret.
    prose: bool = False
    # The flag belongs to one start of a run, so a resume does not report it as changed.
    per_start: bool = False

    def none_stands_for(self, value: object) -> bool:
        """Return whether this value is the very choice that the flag makes when it is None."""
        return self.identity is not None and self.identity(value) == self.identity(None)


def option(default: T, **effects: Any) -> T:
    """Return a dataclass field with that default. The keywords are the fields of `Effects`."""
    metadata = {"effects": Effects(**effects)}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


def declared_flags(
    options: "DataclassInstance | type[DataclassInstance]", prefix: str = ""
) -> Iterator[tuple[str, Effects]]:
    """Yield the dotted name and the effects of each flag of an options class or object, nested groups included."""
    for declared in fields(options):
        name = prefix + declared.name
        if is_dataclass(declared.type):
            yield from declared_flags(declared.type, prefix=f"{name}.")
        else:
            yield name, declared.metadata.get("effects", Effects())


def default_of(options: "DataclassInstance | type[DataclassInstance]", name: str) -> Any:
    """Return the default of one field of an options class or object."""
    [declared] = [declared for declared in fields(options) if declared.name == name]
    if declared.default_factory is MISSING:
        return declared.default
    return declared.default_factory()


def with_flags(options: Options, values: Mapping[str, Any]) -> Options:
    """Return a copy of the options in which the flags with these dotted names have these values."""
    changes: dict[str, Any] = {}
    changes_by_group: dict[str, dict[str, Any]] = {}
    for flag, value in values.items():
        group, _, name = flag.rpartition(".")
        if group:
            changes_by_group.setdefault(group, {})[name] = value
        else:
            changes[name] = value
    for group, group_changes in changes_by_group.items():
        changes[group] = replace(getattr(options, group), **group_changes)
    return replace(options, **changes)


def identity_of(options: "DataclassInstance", prefix: str = "", *, chat: bool = True) -> dict[str, str]:
    """Return the flags that a resume may not change, with their values as checkpoints store them.

    `chat` is false where the data is plain text, on which some flags have no effect.
    """
    identity = {}
    for name, effects in _applicable_flags(options, chat=chat):
        if effects.identity:
            value = attrgetter(name)(options)
            identity[f"--{prefix}{name}"] = effects.identity(value)
    return identity


def token_cache_key_of(options: "DataclassInstance", *, chat: bool) -> dict[str, object]:
    """Return the values of the flags that change the tokens. `chat` is false where the data is plain text."""
    values = {}
    for name, effects in _applicable_flags(options, chat=chat):
        if effects.token_cache:
            values[name] = attrgetter(name)(options)
    return values


def _applicable_flags(options: "DataclassInstance", *, chat: bool) -> Iterator[tuple[str, Effects]]:
    for name, effects in declared_flags(options):
        if chat or not effects.chat_only:
            yield name, effects


def float_text(number: float) -> str:
    """Return a number as the text for `Effects.identity`, which is the same for 1 and 1.0."""
    return str(float(number))


def json_text(value: object) -> str:
    """Return a value as the text for `Effects.identity`, which does not depend on the order of a mapping's keys."""
    return json.dumps(value, sort_keys=True, default=str)
