"""Computes the checksums by which a resume of `treadle.fit` recognises the user's model and data."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.encoding import encode
from treadle.errors import InputError


def digest(*, text: str = "", tensors: Iterable[Tensor] = ()) -> str:
    """Return a short checksum of the text and of the tensors' bytes."""
    checksum = hashlib.sha256(text.encode())
    for tensor in tensors:
        flat = tensor.detach().cpu().contiguous().flatten()
        checksum.update(flat.view(torch.uint8).numpy().data)
    return checksum.hexdigest()[:16]


def digest_examples(examples: Any) -> str:
    """Return a checksum of examples made of tensors, arrays and plain values. For other objects, return "opaque"."""
    tensors: dict[str, Tensor] = {}
    try:
        structure = encode(examples, tensors)  # This moves the tensors into `tensors`.
    except InputError:
        return "opaque"
    return digest(text=json.dumps(structure), tensors=tensors.values())
