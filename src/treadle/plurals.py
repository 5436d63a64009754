"""Writes a number with its noun."""


def counted(number: int, noun: str) -> str:
    """Return "1 file" or "1,200 files", for a noun whose plural ends with an s."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"
