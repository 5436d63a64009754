"""Labelled rows that a tiny classifier can learn, in the words of tests/tiny_encoders.py."""

import random

COLOURS = ("red", "green", "blue")
_WORDS = ("a", "b", "cat", "dog")


def rows(count=12, seed=0):
    """Each text names the colour that is its label."""
    draw = random.Random(seed)
    made = []
    for number in range(count):
        colour = COLOURS[number % 3]
        words = draw.choices(_WORDS, k=draw.randint(1, 6))
        made.append({"text": " ".join([colour, *words]), "label": colour})
    return made


def tagged_rows(count=12, seed=0):
    """Each text names the colours that are its labels, which may be none."""
    draw = random.Random(seed)
    made = []
    for number in range(count):
        colours = draw.sample(COLOURS, k=number % 3)
        made.append({"text": " ".join([*colours, draw.choice(_WORDS)]), "labels": colours})
    return made
