"""Reads whether a row is a good example or a bad one, and refuses a label that could be a class instead.

`columns` is always a row's cells by plain name, without the empty ones.
"""

import math
from collections.abc import Mapping

from treadle.data.formats.cells import as_number
from treadle.data.formats.columns import RowShape
from treadle.data.readers.rows import BadRow, LeftOut, Refusal, plain_name

_LABELS = ("label", "kto_tag")
# These columns may also say that a row is bad. They stop a run only where they do.
_VERDICTS = ("correct", "is_correct", "good", "is_good", "accepted", "approved", "desirable", "verdict", "thumbs_up")
LABEL_COLUMNS = _LABELS + _VERDICTS

_GOOD_WORDS = ("yes", "good", "correct", "desirable", "accepted", "pass")
_BAD_WORDS = ("no", "bad", "incorrect", "wrong", "undesirable", "rejected", "fail")
# A label with one of these words may judge the reply. Any other word is the name of a class, such as `billing`.
_DOUBTFUL_WORDS = frozenset(_BAD_WORDS).union(
    ["n", "f", "not", "false", "negative", "neg", "down", "downvote", "dislike", "disliked", "poor", "worse", "low"],
    ["reject", "failed", "invalid", "unsafe", "harmful", "toxic", "unhelpful", "hallucinated", "hallucination", "👎"],
)


def is_good(name: str, cell: object) -> bool:
    """Return whether the cell of --data.label_field marks a good example. Refuse a cell that says neither."""
    verdict = _verdict(cell)
    if verdict is None:
        raise BadRow(f"{name!r} is {repr(cell)[:40]}, and must be true, 1, yes or good, or false, 0, -1, no or bad")
    return verdict


def has_verdict(columns: Mapping[str, object]) -> bool:
    """Return whether the row's label says that its reply is good or bad."""
    return any(_verdict(columns[name]) is not None for name in LABEL_COLUMNS if name in columns)


def read_kto_label(name: str, cell: object, notes: list[str]) -> float:
    """Return 1 for a good reply and 0 for a bad one. Refuse any other label: -1 may mean that there is none."""
    number = as_number(cell)
    what = "neither true (or 1) nor false (or 0)"
    remedy = f"Fix it, or pass --data.label_field {name} to read yes and good as true, and -1, no and bad as false."
    if number is None or not math.isfinite(number):
        raise BadRow(f"{name!r} is {repr(cell)[:40]}, which is {what}", remedy)
    if number not in (0, 1):
        notes.append(Refusal(f"have a {name} that is {what}", remedy=remedy))
    return number


def _verdict(cell: object) -> bool | None:
    """Return True for a cell that can mean a good example, False for a bad one, and None for any other."""
    number = as_number(cell)
    word = plain_name(cell)
    if number == 1 or word in _GOOD_WORDS:
        return True
    if number in (0, -1) or word in _BAD_WORDS:
        return False
    return None


def check_labels(columns: Mapping[str, object], shape: RowShape, *, kind: str, notes: list[str]) -> None:
    """Raise `LeftOut` for a row that is plainly labelled as bad, and add a `Refusal` for a label that is ambiguous."""
    for name in LABEL_COLUMNS:
        if name not in columns:
            continue
        verdict = _verdict(columns[name])
        if kind == "chat" and _is_plainly_bad(name, columns[name]):
            raise LeftOut(f"are marked as bad examples ({name} is false or 0)")
        if name == "label" and shape.is_plain_text and plain_name(columns[name]) != "true":
            what = "have a 'label' beside their text, on which the model would not train"
            notes.append(_ambiguous(name, what, shape, is_verdict=verdict is not None))
        elif name == "label" and not shape.rejected and _is_name_of_class(columns[name]):
            continue
        elif verdict is False or (verdict is None and name in _LABELS):
            what = f"have a {name!r} that may mark a bad example, or may be a class"
            notes.append(_ambiguous(name, what, shape, is_verdict=verdict is not None))


def _is_name_of_class(cell: object) -> bool:
    if not isinstance(cell, str) or as_number(cell) is not None:
        return False
    return _DOUBTFUL_WORDS.isdisjoint(plain_name(cell).split("_"))


def leave_out_as_before(columns: Mapping[str, object], shape: RowShape) -> None:
    """Raise `LeftOut` as the earlier rules did, for which a label of 0 beside a `completion` meant a bad example."""
    for name in _LABELS:
        is_zero = as_number(columns.get(name)) == 0
        if is_zero and (shape.response == "completion" or _is_plainly_bad(name, columns[name])):
            raise LeftOut(f"are marked as bad examples ({name} is false or 0)")


def _is_plainly_bad(name: str, cell: object) -> bool:
    if name == "kto_tag":
        return as_number(cell) == 0
    return name == "label" and plain_name(cell) == "false"


def _ambiguous(name: str, what: str, shape: RowShape, *, is_verdict: bool) -> Refusal:
    if shape.rejected:
        return Refusal(what, remedy="In a pair, the chosen reply is always the better one.", key=name, of_column=True)
    remedy = f"To leave out the rows whose {name} is false, 0, -1, no or bad, pass --data.label_field {name}."
    if not is_verdict:
        remedy = f"If it marks bad rows, rewrite it as true or false, and pass --data.label_field {name}."
    if name == "label":
        remedy += f" {classify_advice(name, shape)}"
    return Refusal(what, remedy=remedy, key=name, of_column=True)


def classify_advice(name: str, shape: RowShape) -> str:
    """Return the sentence that says how to learn to predict this column."""
    flags = f"--data.prompt_field {shape.prompt or shape.whole} --data.response_field {name}"
    return f"To train a classifier, use `treadle classify`. To predict it as the reply, pass {flags}."
