"""Turns the cell of a label into the label's name, or into a list of names where a row may have several.

A name is text, and is the same however a file holds it: 1, 1.0 and "1" are one label, and so are true and "TRUE".
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from treadle.data.formats.cells import as_number, as_string, plain_value, structured
from treadle.data.readers.rows import BadRow, check_text

Label = str | list[str]

# pandas writes 1 as 1.0 once its column has had an empty cell, and a spreadsheet may write 10 as 1.0E+01.
_FORMATTED_NUMBER = re.compile(r"-?[0-9]{1,15}(?:\.0+|(?:\.[0-9]+)?[eE]\+[0-9]{1,2})")
_NO_VALUE = re.compile(r"|NaN|#N/A|#NAME\?|#[A-Z/0]+!")  # as programs and spreadsheets write it
_LIST_AS_TEXT = re.compile(r"""\[\s*(["'\d].*)?\]""", re.DOTALL)
_SHORTEST_VECTOR = 3  # A shorter list of 0 and 1 may be the labels 0 and 1 themselves.


def read_label(cell: object, column: str, *, separator: str | None, class_names: Sequence[str] | None) -> Label:
    """Return the label in a cell. `class_names` are those of a `ClassLabel` column, whose cells hold their numbers."""
    value = plain_value(cell)
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value.strip()):
        value = structured(value, repr(column))
    if separator and value is None:  # This is how pandas and Arrow read an empty cell.
        value = []
    if separator and not isinstance(value, list):
        value = [part for part in as_string(value, repr(column)).split(separator) if part.strip()]
    if not isinstance(value, list):
        return _name_of(value, column, class_names)

    names = [_name_of(item, column, class_names) for item in value]
    if class_names is None and set(names) <= {"0", "1"}:
        if len(names) >= _SHORTEST_VECTOR:  # a multi-hot vector, as `transformers` takes it
            return [str(position) for position, name in enumerate(names) if name == "1"]
        if len(set(names)) < len(names):
            raise BadRow(f"{column!r} is {value}, which has a label twice", "List the names of the row's labels.")
    return list(dict.fromkeys(names))


def read_marked_labels(cells: Mapping[str, object]) -> list[str]:
    """Return a row's labels, where each label has a column of its name, in which 1 or true marks the row."""
    marked = []
    for name, cell in cells.items():
        mark = as_number(cell)
        if mark not in (0, 1):
            raise BadRow(f"the label {name!r} is {repr(cell)[:40]}, and must be 1, 0, true or false")
        if mark:
            marked.append(name)
    return marked


def label_name(text: str) -> str:
    """Return the one spelling that a label's text has in a run."""
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    if name.lower() in ("true", "false"):
        return name.lower()
    if _FORMATTED_NUMBER.fullmatch(name) and float(name).is_integer():
        return str(int(float(name)))
    return name


def _name_of(value: object, column: str, class_names: Sequence[str] | None) -> str:
    what = f"the label in {column!r}"
    if class_names is not None and isinstance(value, int):
        if not 0 <= value < len(class_names):  # The data sets on the hub have -1 for a row without a label.
            raise BadRow(f"{what} is {value}, which stands for none of its {len(class_names)} classes")
        value = class_names[value]
    if isinstance(value, bool):
        value = str(value)
    name = label_name(as_string(value, what))
    if _NO_VALUE.fullmatch(name):
        raise BadRow(f"{what} is missing")
    check_text(name)
    return name
