"""Reads a run's health warnings and fallback notices back from events.jsonl."""

from pathlib import Path
from typing import TypedDict

from treadle.notices import Notice
from treadle.report import jsonl
from treadle.report.jsonl import JsonObject

EVENTS = "events.jsonl"


class ListedNotice(TypedDict):
    """A health warning or a fallback notice, in the form that summary.json stores."""

    name: str
    step: int
    message: str


class ListedNotices(TypedDict):
    """All the notices of a run, under their keys in summary.json."""

    warnings: list[ListedNotice]
    fallbacks: list[ListedNotice]


def earlier_notices(folder: Path) -> list[Notice]:
    """Return the notices that the run has already given, which a resume must not repeat."""
    return [Notice(event["kind"], event["name"], event["message"]) for event in _notice_events(folder)]


def listed_notices(folder: Path) -> ListedNotices:
    """Return the run's health warnings and fallback notices, each in the order in which they were given."""
    events = _notice_events(folder)
    return ListedNotices(warnings=_of_kind(events, "warning"), fallbacks=_of_kind(events, "fallback"))


def _of_kind(events: list[JsonObject], kind: str) -> list[ListedNotice]:
    notices = []
    for event in events:
        if event["kind"] == kind:
            notices.append(ListedNotice(name=event["name"], step=event["step"], message=event["message"]))
    return notices


def _notice_events(folder: Path) -> list[JsonObject]:
    """Return the events that are notices. Only a notice has a name."""
    events: list[JsonObject] = []
    for event in jsonl.read(folder / EVENTS):
        if event["kind"] == "start":  # with no checkpoint to resume from, the run began again
            events.clear()
        elif event.get("name"):
            events.append(event)
    return events
