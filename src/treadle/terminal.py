"""Keeps users' and models' text from acting on the terminal that shows it."""

import re

# This matches control characters other than tabs and line breaks, marks that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)")


def printable(text: str) -> str:
    r"""Return the text with each character that a terminal would obey spelled out, such as `\x1b` for an escape."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
