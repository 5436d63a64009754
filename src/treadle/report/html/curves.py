"""Holds one metric's values over a run, and thins them for drawing without losing a spike."""

from array import array
from itertools import pairwise
from typing import TypedDict

import numpy as np

BUCKETS = 400

Point = tuple[int, float]  # a step and its value


class ThinnedCurve(TypedDict):
    """A curve in the form that the page's script draws."""

    points: list[Point]
    trend: list[Point]
    gaps: list[int]


class Curve:
    """One metric's value at each step that has it."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.values = array("d")
        self.gaps: list[int] = []  # steps at which the value was not finite

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)

    def thinned(self) -> ThinnedCurve:
        """Return the curve to draw.

        A long curve is split into buckets. It keeps each one's lowest and highest `points`, and its mean in `trend`.
        """
        steps = np.asarray(self.steps)
        values = np.asarray(self.values)
        trend = []
        if len(steps) <= 2 * BUCKETS:
            kept = set(range(len(steps)))
        else:
            kept = {0, len(steps) - 1}
            edges = np.linspace(0, len(steps), BUCKETS + 1).astype(int)
            for start, end in pairwise(edges):
                bucket = values[start:end]
                kept.add(start + int(bucket.argmin()))
                kept.add(start + int(bucket.argmax()))
                trend.append(_point(steps[start:end].mean(), bucket.mean()))
        points = [_point(steps[index], values[index]) for index in sorted(kept)]
        return ThinnedCurve(points=points, trend=trend, gaps=self._thinned_gaps())

    def _thinned_gaps(self) -> list[int]:
        """Return the last gap in each bucket of steps."""
        bucket_width = 1 + max(self.gaps, default=0) // BUCKETS
        last_by_bucket = {step // bucket_width: step for step in self.gaps}
        return list(last_by_bucket.values())


def _point(step: float, value: float) -> Point:
    """Round a point to a whole step and six significant digits."""
    return round(step), float(f"{value:.6g}")
