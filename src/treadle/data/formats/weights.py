"""Reads whether a message is in the loss, from any of the keys that other trainers use to say so."""

from treadle.data.formats.cells import as_number
from treadle.data.formats.parts import JsonObject
from treadle.data.readers.rows import BadRow

_FLAG_KEYS = ("weight", "train", "training", "loss")  # these must be 0 or 1
_SCALE_KEYS = ("loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "trainable", "train_on", "learn")
_WEIGHT_KEYS = _FLAG_KEYS + _SCALE_KEYS
_MASK_KEYS = ("masked", "mask")  # true leaves the message out of the loss
_PART_WEIGHT_KEYS = ("train_detail", "training_detail", "train_details")

LOSS_ON_OTHERS = "ask for a loss on a message that is not the assistant's, which is not honoured"
_WEIGHTED_PARTS = "weight parts of a message, which is not honoured: a reply is scored whole"


def is_in_loss(given: JsonObject, *, role: str, what: str, notes: list[str]) -> bool:
    """Return whether no key of the message gives it a weight of 0. Add a note for each weight that is not honoured."""
    weights = _weights_of(given, what)
    in_loss = 0 not in weights
    if role != "assistant":
        if any(weights):
            notes.append(LOSS_ON_OTHERS)
    elif in_loss and any(weight != 1 for weight in weights):
        notes.append("give a reply a weight other than 0 or 1, which is not honoured: it counts as 1")
    if any(given.get(key) for key in _PART_WEIGHT_KEYS):
        notes.append(_WEIGHTED_PARTS)
    return in_loss


def note_weighted_parts(parts: list[JsonObject], notes: list[str]) -> None:
    """Add one note if any content part has a weight of its own other than 1."""
    for part in parts:
        for key in _WEIGHT_KEYS:
            if key in part and as_number(part[key]) != 1:
                notes.append(_WEIGHTED_PARTS)
                return


def _weights_of(given: JsonObject, what: str) -> list[float | None]:
    """Return every weight that the message's keys give it, with None for a value that is no number."""
    weights = []
    for key in _WEIGHT_KEYS:
        if key not in given:
            continue
        weight = as_number(given[key])
        if key in _FLAG_KEYS and weight not in (0, 1):
            raise BadRow(f"{what} has the {key} {repr(given[key])[:40]}; it must be 0 or 1")
        weights.append(weight)
    for key in _MASK_KEYS:
        if key not in given:
            continue
        masked = as_number(given[key])
        if masked is None:
            weights.append(None)
        else:
            weights.append(1 - masked)
    if isinstance(given.get("label"), bool):
        weights.append(as_number(given["label"]))
    return weights
