"""Reads the columns beside a row's text that change what is trained: its weight, masks and template variables.

Each such column is honoured, or else refused. `columns` is always a row's cells by plain name, without the empty ones.
"""

import math
from collections.abc import Mapping

from treadle.data.formats.cells import as_number, is_empty, plain_value, structured
from treadle.data.formats.labels import LABEL_COLUMNS
from treadle.data.formats.messages import Message
from treadle.data.formats.template import Template
from treadle.data.formats.weights import LOSS_ON_OTHERS
from treadle.data.options import RESERVED_VARIABLES
from treadle.data.readers.rows import BadRow, LeftOut, Refusal

WEIGHTS = ("weight", "loss_weight", "sample_weight", "loss_scale")
_MESSAGE_MASKS = ("loss_mask", "message_loss_mask", "train_mask", "weights", "loss_weights")
_VARIABLE_SETS = ("chat_template_kwargs", "template_kwargs")
_VARIABLES = ("enable_thinking", "reasoning_effort", "documents")
TEMPLATE_COLUMNS = _VARIABLE_SETS + _VARIABLES
_THINKING_SWITCHES = ("enable_thinking", "reasoning_effort")
# Other trainers act on these columns. Each has the advice that its refusal gives.
_NOT_HONOURED = {
    "chat_template": "A run has one chat template, which --data.template sets.",
    "margin": "A loss of your own can read it: see --objective.",
    "ref_chosen_logps": "treadle computes the reference model's log-probs itself.",
    "ref_rejected_logps": "treadle computes the reference model's log-probs itself.",
    "seq_lengths": "Give each example a row of its own, since treadle packs them itself.",
}
# These have a number for each token. They are read as fields only where the row's shape has no use for them.
_TOKEN_COLUMNS = ("position_ids", "mask", "labels", "completion_mask", "assistant_masks")
FIELDS = frozenset(
    [*LABEL_COLUMNS, *WEIGHTS, *_MESSAGE_MASKS, *_VARIABLE_SETS, *_VARIABLES, *_NOT_HONOURED, *_TOKEN_COLUMNS]
)
_IGNORED_LABEL = -100
_LARGEST_PLAIN_WEIGHT = 10  # a larger `weight` is more often that of a product or of a person than one in the loss


def row_weight(columns: Mapping[str, object], *, named: str | None, may_leave_out: bool, notes: list[str]) -> float:
    """Return the row's weight in the loss. With `may_leave_out`, raise `LeftOut` if that is 0.

    `named` is the column in --data.weight_field.
    """
    product = 1.0
    for name in dict.fromkeys([*WEIGHTS, named]):
        if name is None or name not in columns:
            continue
        weight = as_number(columns[name])
        if weight is None or not 0 <= weight < math.inf:
            what = f"have a {name} that is negative, infinite or not a number"
            notes.append(Refusal(what, remedy="A weight in the loss must be a number from 0 up.", key=name))
        elif weight == 0 and may_leave_out:
            raise LeftOut(f"have a {name} of 0")
        else:
            product *= weight
    return product


def refuse_implausible_weight(columns: Mapping[str, object], notes: list[str]) -> None:
    """Add a refusal if the column `weight` is so large that it probably is no weight in the loss."""
    weight = as_number(columns.get("weight"))
    if weight is not None and weight > _LARGEST_PLAIN_WEIGHT:
        what = f"have a weight above {_LARGEST_PLAIN_WEIGHT}, which may be data and not a weight in the loss"
        remedy = "To multiply each row's loss by it, pass --data.weight_field weight."
        notes.append(Refusal(what, remedy=remedy, key="weight", of_column=True, applies_in_rl=True))


def refuse_unhonoured(columns: Mapping[str, object], notes: list[str]) -> None:
    """Add a refusal for each column that would change the loss in another trainer, and that treadle does not act on."""
    for name, advice in _NOT_HONOURED.items():
        if name in columns:
            notes.append(_not_honoured(name, advice))
    for name in _TOKEN_COLUMNS:
        if name in columns and _changes_the_loss(name, _numbers_in(columns[name], name)):
            advice = "It is read only beside `input_ids`, in fine-tuning."
            if name in ("position_ids", "mask"):
                advice = "Give each example a row of its own, and name its mask `loss_mask`."
            notes.append(_not_honoured(name, advice))


def _changes_the_loss(name: str, numbers: list[float | None]) -> bool:
    """Return whether a column with a number for each token masks any of them, or packs several examples."""
    if name == "position_ids":
        return numbers.count(0) > 1
    if name == "labels":
        return _IGNORED_LABEL in numbers
    return 0 in numbers


def _not_honoured(name: str, advice: str) -> Refusal:
    return Refusal(f"have a {name} column that is not honoured", remedy=advice, key=name, of_column=True)


def apply_message_masks(messages: list[Message], columns: Mapping[str, object], notes: list[str]) -> list[Message]:
    """Return the messages weighted by any column that has a number for each message, or for each reply."""
    for name in _MESSAGE_MASKS:
        if name in columns:
            messages = _apply_mask(messages, _numbers_in(columns[name], name), name, notes)
    return messages


def _numbers_in(cell: object, name: str) -> list[float | None]:
    """Return the numbers in a cell's list, with None for any other item. Return no numbers if it holds no list."""
    cell = plain_value(cell)
    if isinstance(cell, str) and cell.startswith("["):
        try:
            cell = structured(cell, repr(name))
        except BadRow:
            return []
    if not isinstance(cell, list):
        return []
    return [as_number(item) for item in cell]


def _apply_mask(messages: list[Message], numbers: list[float | None], name: str, notes: list[str]) -> list[Message]:
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    weights = [number for number in numbers if number is not None and 0 <= number < math.inf]
    if not weights or weights != numbers or len(weights) not in (len(messages), len(replies)):
        notes.append(_not_honoured(name, "It must have a number from 0 up for each message, or for each reply."))
        return messages
    indices = replies
    if len(weights) == len(messages):
        indices = list(range(len(messages)))

    weighted = list(messages)
    for index, weight in zip(indices, weights, strict=True):
        message = messages[index]
        if weight and index not in replies:
            notes.append(Refusal(LOSS_ON_OTHERS, remedy=f"Give such messages a 0 in {name}.", key=name))
        elif weight != 1:
            weighted[index] = {**message, "weight": weight * message.get("weight", 1)}
    return weighted


def template_variables(columns: Mapping[str, object], template: Template, notes: list[str]) -> dict[str, object]:
    """Return the template variables that a row sets and the template uses. Refuse the row if that loses any text."""
    variables = _variables_in_own_columns(columns, template)
    variables.update(_variables_in_objects(columns))
    used = {}
    for name, value in variables.items():
        if name not in RESERVED_VARIABLES and template.uses(name):
            used[name] = value
            continue
        what = f"set {str(name)[:40]!r}, which the chat template does not use"
        if name in _THINKING_SWITCHES or isinstance(value, bool):
            notes.append(what)
        elif not is_empty(value):
            remedy = "Pass a template that does as --data.template."
            if name in columns:
                remedy += f" To put it before the prompt, pass --data.context_field {name}."
            notes.append(Refusal(what, remedy=remedy, key=str(name), of_column=True))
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
