"""Finds a classifier's most frequent confusions and its worst mistakes, in the files that its evaluations leave."""

import heapq
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from treadle.report import jsonl
from treadle.report.jsonl import JsonObject

_CONFUSIONS_SHOWN = 15
_MISTAKES_SHOWN = 20
_FILE_NAME = re.compile(r"(?P<role>valid|test)-(?:(?P<set>.*)-)?step-(?P<step>\d+)\.jsonl")
_ROLE_TITLES = {"valid": "validation", "test": "test"}


@dataclass(frozen=True)
class Confusion:
    """One way to be wrong. Where a row may have several labels, it is the labels that were missed and those added."""

    label: str  # empty if no label was missed
    predicted: str  # empty if no label was added
    count: int


@dataclass(frozen=True)
class Mistakes:
    """What a classifier got wrong in one evaluation of one data set."""

    title: str
    file: str
    rows: int
    wrong: int
    confusions: list[Confusion]  # the most frequent first
    worst: list[JsonObject]  # the rows with the highest loss first


def read_mistakes(run: Path, *, exported_step: int | None) -> list[Mistakes]:
    """Return the mistakes on each data set, of the exported model if that is an earlier step's, or else the latest."""
    files_by_set: dict[str, dict[int, Path]] = {}
    for path in sorted((run / "eval").glob("*.jsonl"), reverse=True):  # This puts validation before the test.
        match = _FILE_NAME.fullmatch(path.name)
        if match:
            title = f"{_ROLE_TITLES[match['role']]} {unquote(match['set'] or '')}".strip()
            files_by_set.setdefault(title, {})[int(match["step"])] = path
    found = []
    for title, files in files_by_set.items():
        step = exported_step if exported_step in files else max(files)
        found.append(_read_file(files[step], title=title))
    return found


def _read_file(path: Path, *, title: str) -> Mistakes:
    row_count = 0
    wrong_rows = []
    counts: Counter[tuple[str, str]] = Counter()
    for row in jsonl.read(path):
        row_count += 1
        right = _as_list(row.get("label"))
        predicted = _as_list(row.get("predicted"))
        missed = [name for name in right if name not in predicted]
        added = [name for name in predicted if name not in right]
        if missed or added:
            counts[", ".join(missed), ", ".join(added)] += 1
            wrong_rows.append(row | {"label": right, "predicted": predicted})
    confusions = []
    for (label, predicted_label), count in counts.most_common(_CONFUSIONS_SHOWN):
        confusions.append(Confusion(label=label, predicted=predicted_label, count=count))
    return Mistakes(
        title=title,
        file=f"{path.parent.name}/{path.name}",
        rows=row_count,
        wrong=len(wrong_rows),
        confusions=confusions,
        worst=heapq.nlargest(_MISTAKES_SHOWN, wrong_rows, key=_loss_of),
    )


def _as_list(label: object) -> list[str]:
    if isinstance(label, list):
        return [str(name) for name in label]
    return [str(label)]


def _loss_of(row: JsonObject) -> float:
    """Return the row's loss. A file has null for one that was not finite."""
    loss = row.get("loss")
    return loss if jsonl.is_number(loss) else math.inf
