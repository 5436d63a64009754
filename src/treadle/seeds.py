"""Derives independent seeds from the run's one seed."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that depends only on `parts`, and is the same in every process and release."""
    text = "\0".join(str(part) for part in parts)
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
