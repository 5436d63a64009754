"""Reads the columns beside a row's text that change what is trained: its label, weight, mask and template variables.

Each such column is honoured, or else named in a note to the user. `columns` is always a row's cells by plain name.
"""

from collections.abc import Mapping

from treadle.data.formats.cells import as_number, is_empty, plain_value, structured
from treadle.data.formats.messages import Message
from treadle.data.formats.template import Template
from treadle.data.formats.weights import LOSS_ON_OTHERS
from treadle.data.options import RESERVED_VARIABLES
from treadle.data.readers.rows import BadRow

_LABELS = ("label", "kto_tag")
_WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss_scale")
_MESSAGE_MASKS = ("loss_mask", "message_loss_mask", "train_mask", "weights", "loss_weights")
_VARIABLE_SETS = ("chat_template_kwargs", "template_kwargs")
_VARIABLES = ("enable_thinking", "reasoning_effort", "documents")
_NOT_HONOURED = (
    "chat_template",
    "margin",
    "ref_chosen_logps",
    "ref_rejected_logps",
    "seq_lengths",
    "position_ids",
    # The masks below count here only where the row's shape has no use for them.
    "mask",
    "labels",
    "completion_mask",
    "assistant_masks",
)
FIELDS = frozenset(_LABELS + _WEIGHTS + _MESSAGE_MASKS + _VARIABLE_SETS + _VARIABLES + _NOT_HONOURED)


class LeftOut(Exception):
    """The data says not to train on a row. The message gives the reason, after "rows were left out because they"."""


def check_wanted(columns: Mapping[str, object], kind: str, *, is_completion: bool, notes: list[str]) -> None:
    """Raise `LeftOut` for a row that is labelled as bad or has a weight of 0.

    `is_completion` says that the reply's column is named `completion`, as it is in data for KTO.
    """
    if kind in ("chat", "text"):
        _check_labels(columns, kind, is_completion=is_completion, notes=notes)
    _check_weights(columns, kind, notes)
    if kind != "prompt":  # a prompt's other columns belong to the reward functions
        for name in _NOT_HONOURED:
            if name in columns:
                notes.append(_not_honoured(name))


def _check_labels(columns: Mapping[str, object], kind: str, *, is_completion: bool, notes: list[str]) -> None:
    for name in _LABELS:
        if name not in columns or as_number(columns[name]) != 0:
            continue
        # In a data set for classification, 0 is a class like any other.
        is_false = str(columns[name]).strip().lower() == "false"
        is_bad_example = name != "label" or is_completion or is_false
        if is_bad_example and kind == "chat":
            raise LeftOut(f"are marked as bad examples ({name} is false or 0)")
        if is_bad_example:
            notes.append(f"have a {name} of false, which pretraining does not honour")
        elif kind == "chat":
            notes.append("have the label 0, and are trained on all the same (a label of false leaves a row out)")


def _check_weights(columns: Mapping[str, object], kind: str, notes: list[str]) -> None:
    for name in _WEIGHTS:
        if name not in columns:
            continue
        weight = as_number(columns[name])
        if weight == 0 and kind in ("chat", "pair"):
            raise LeftOut(f"have a {name} of 0")
        if weight != 1:
            notes.append(f"have a {name} that is not honoured: every row counts the same")


def apply_message_masks(messages: list[Message], columns: Mapping[str, object], notes: list[str]) -> list[Message]:
    """Return the messages weighted by any column that has a 0 or 1 for each message, or for each reply."""
    for name in _MESSAGE_MASKS:
        if name in columns:
            flags = _mask_flags(columns[name], name)
            messages = _apply_mask(messages, flags, name, notes)
    return messages


def _mask_flags(cell: object, name: str) -> list[float | None]:
    """Return the numbers in a mask's cell, or an empty list if the cell holds no list."""
    cell = plain_value(cell)
    if str(cell).startswith("["):
        cell = structured(cell, repr(name))
    if not isinstance(cell, list):
        return []
    return [as_number(flag) for flag in cell]


def _apply_mask(messages: list[Message], flags: list[float | None], name: str, notes: list[str]) -> list[Message]:
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not flags or len(flags) not in (len(messages), len(replies)) or not set(flags) <= {0, 1}:
        notes.append(f"{_not_honoured(name)}, as it is not a 0 or 1 for each message or for each reply")
        return messages
    indices = replies
    if len(flags) == len(messages):
        indices = list(range(len(messages)))
    weights = dict(zip(indices, flags, strict=True))
    if any(weight and index not in replies for index, weight in weights.items()):
        notes.append(LOSS_ON_OTHERS)

    weighted = list(messages)
    for index, weight in weights.items():
        if not weight:
            weighted[index] = {**messages[index], "weight": 0}
    return weighted


def _not_honoured(name: str) -> str:
    return f"have a {name} column that is not honoured"


def template_variables(columns: Mapping[str, object], template: Template, notes: list[str]) -> dict[str, object]:
    """Return the template variables that a row sets and the template uses. Add a note for each of the others."""
    variables = _variables_in_own_columns(columns, template)
    variables.update(_variables_in_objects(columns))
    used = {}
    for name, value in variables.items():
        if name in RESERVED_VARIABLES or not template.uses(name):
            notes.append(f"set {str(name)[:40]!r}, which the chat template does not use")
        else:
            used[name] = value
    return used


def _variables_in_own_columns(columns: Mapping[str, object], template: Template) -> dict[str, object]:
    variables: dict[str, object] = {}
    for name in _VARIABLES:
        if not is_empty(columns.get(name)):
            variables[name] = plain_value(columns[name], columnar=True)
    thinking = variables.get("enable_thinking")
    if isinstance(thinking, str | int | float):
        variables["enable_thinking"] = bool(as_number(thinking))  # templates test it with `is false`
    if isinstance(variables.get("documents"), str) and template.uses("documents"):
        variables["documents"] = structured(variables["documents"], "'documents'")
    return variables


def _variables_in_objects(columns: Mapping[str, object]) -> dict[str, object]:
    """Return the variables in a column such as `chat_template_kwargs`, which holds several in one object."""
    variables = {}
    for name in _VARIABLE_SETS:
        if is_empty(columns.get(name)):
            continue
        given = structured(plain_value(columns[name]), repr(name))
        if not isinstance(given, dict):
            raise BadRow(f"{name!r} is {repr(given)[:60]}, not an object")
        for key, value in given.items():
            if value is not None:
                variables[key] = value
    return variables
