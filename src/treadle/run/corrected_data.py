"""Resuming a run whose rows are now read otherwise than when it began. A checkpoint's pinned values say if they are."""

from treadle import notices
from treadle.data.corpus import Corpus
from treadle.run.lifecycle import Run

_DATA = "training data"  # in a run's identity


def keeps_places(run: Run | None) -> bool:
    """Return whether rows that are left out keep their places in the order, since the run began by training on them."""
    if run is None or run.earlier is None:
        return False
    return run.pinned["keeps_places"]


def pin(run: Run) -> dict[str, bool]:
    """Return what each new checkpoint stores for this module."""
    return {"keeps_places": keeps_places(run), "tokens_uncorrected": False}


def allow_corrections(run: Run, corpus: Corpus) -> None:
    """Let a resumed run go on with other tokens than it stored, but only where a correction can have changed them."""
    assert run.earlier is not None
    has_corrected_rows = any(source.findings.corrected for source in corpus.train)
    if not (run.pinned["tokens_uncorrected"] and has_corrected_rows):
        return
    stored = run.earlier["identity"]
    if stored.get(_DATA) not in (None, corpus.identity[_DATA]):
        del stored[_DATA]
        notices.warn(
            "corrected_tokens",
            "This run began with an earlier treadle, which read some of these rows wrongly. It goes on from the same "
            "example, with the corrected tokens, which `treadle inspect` shows. If you have changed the data itself, "
            "stop the run and put it back.",
        )
