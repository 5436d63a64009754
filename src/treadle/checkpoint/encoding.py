"""Turns nested state into JSON and a flat dict of tensors, so that storing it needs no pickle.

A value that JSON has no form for, such as a tensor or a tuple, becomes a dict whose key "$" names the value's type.
"""

import base64
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from treadle.errors import InputError

_TAG = "$"
_PLAIN_DTYPE_KINDS = "biufcSU"  # NumPy's codes for booleans, numbers and strings, whose bytes are their whole value


def encode(value: object, tensors: dict[str, Tensor], path: str = "") -> object:
    """Return a copy of `value` that JSON can hold. Each tensor is added to `tensors`, and is replaced by its key there.

    `path` is the place of `value` in the whole state, such as "/engine/weights". A tensor's key is its path.
    """
    match value:
        case np.ndarray() | np.generic() if value.dtype.kind in _PLAIN_DTYPE_KINDS:
            return _encode_array(value)
        case None | bool() | int() | float() | str():
            return value
        case Tensor():
            tensors[path] = value.detach()
            return {_TAG: "tensor", "key": path}
        case bytes():
            return {_TAG: "bytes", "data": base64.b64encode(value).decode()}
        case list():
            return _encode_items(value, tensors, path)
        case tuple():
            return {_TAG: "tuple", "items": _encode_items(value, tensors, path)}
        case deque():
            return {_TAG: "deque", "items": _encode_items(value, tensors, path), "maxlen": value.maxlen}
        case Mapping() if all(isinstance(key, str) and key != _TAG for key in value):
            return {key: encode(item, tensors, f"{path}/{_escape(key)}") for key, item in value.items()}
        case Mapping():
            pairs = (list(pair) for pair in value.items())
            return {_TAG: "dict", "items": _encode_items(pairs, tensors, path)}
    raise InputError(
        f"The state at {path.lstrip('/')} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "Use tensors, NumPy arrays, numbers, strings, bytes and None, in dicts, lists and tuples."
    )


def _encode_items(items: Iterable[object], tensors: dict[str, Tensor], path: str) -> list[object]:
    return [encode(item, tensors, f"{path}/{index}") for index, item in enumerate(items)]


def _encode_array(array: np.ndarray | np.generic) -> dict[str, object]:
    """Encode a NumPy array, or a NumPy scalar, whose shape is stored as None."""
    data = base64.b64encode(array.tobytes()).decode()
    shape = None
    if isinstance(array, np.ndarray):
        shape = list(array.shape)
    return {_TAG: "array", "dtype": array.dtype.str, "shape": shape, "data": data}


def _escape(key: str) -> str:
    """Escape a key as a JSON pointer does, so that no two places in the state have the same path."""
    return key.replace("~", "~0").replace("/", "~1")


def decode(value: object, tensor: Callable[[str], Tensor]) -> Any:
    """Return the state that `encode` turned into `value`. The function `tensor` returns the tensor for a key."""
    if isinstance(value, list):
        return [decode(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get(_TAG):
        case "tensor":
            return tensor(value["key"])
        case "array":
            return _decode_array(value["data"], dtype=value["dtype"], shape=value["shape"])
        case "bytes":
            return base64.b64decode(value["data"])
        case "tuple":
            return tuple(decode(value["items"], tensor))
        case "deque":
            return deque(decode(value["items"], tensor), maxlen=value["maxlen"])
        case "dict":
            return dict(decode(value["items"], tensor))
    return {key: decode(item, tensor) for key, item in value.items()}


def _decode_array(data: str, *, dtype: str, shape: list[int] | None) -> np.ndarray | np.generic:
    flat = np.frombuffer(base64.b64decode(data), dtype)
    if shape is None:
        return flat[0]
    return flat.reshape(shape).copy()


def merge(first: object, second: object) -> object:
    """Return the union of two ranks' encoded states. Where both have a value, the one in `first` is kept."""
    if not isinstance(first, dict) or not isinstance(second, dict):
        return first
    if _TAG in first:  # this dict stands for one value, such as a tensor
        return first
    union = dict(first)
    for key, value in second.items():
        if key in first:
            union[key] = merge(first[key], value)
        else:
            union[key] = value
    return union
