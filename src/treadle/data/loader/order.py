"""Computes seeded permutations that take no memory, and are the same in every release of every library."""

import numpy as np
from numpy.typing import NDArray

from treadle.seeds import derive_seed

_ROUNDS = 6


def permuted(positions: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Return the values that stand at these positions in a random permutation of `range(size)`.

    A Feistel network permutes a range whose size is a power of four. A value that comes out at `size` or beyond goes
    through the network again, which is known as cycle walking.
    """
    bits = (size - 1).bit_length()
    half_bits = max(3, (bits + 1) // 2)
    keys = [np.uint64(derive_seed(seed, number)) for number in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    unfinished = np.arange(len(values))
    while len(unfinished):
        values[unfinished] = _feistel(values[unfinished], keys, half_bits)
        unfinished = unfinished[values[unfinished] >= size]
    return values.astype(np.int64)


def _feistel(values: NDArray[np.uint64], keys: list[np.uint64], half_bits: int) -> NDArray[np.uint64]:
    """Map values of twice `half_bits` bits one to one onto such values, with one round for each key."""
    shift = np.uint64(half_bits)
    mask = np.uint64((1 << half_bits) - 1)
    left = values >> shift
    right = values & mask
    for key in keys:
        mixed = left ^ (_scramble(right + key) & mask)
        left = right
        right = mixed
    return (left << shift) | right


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Mix the bits of each value with the finalizer of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
