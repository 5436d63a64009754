"""TEMPORARY"""

from treadle.model.fusing import decoding_forwards, fuse_layers
from treadle.model.replacing import Change, changed_forwards

fused_forwards = decoding_forwards


def overridden(forwards):  # type: ignore[no-untyped-def]
    return changed_forwards(Change.DECODING, forwards)


__all__ = ["fuse_layers"]
