"""Reads the next batch in a thread while the device works on the current one."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from treadle.data.loader.feed import Feed
from treadle.data.sample import Example


@dataclass(frozen=True)
class _PrefetchedBatch:
    """A batch, and where the feed stood just after it."""

    examples: list[Example]
    epochs: int
    feed_state: dict[str, Any]


class PrefetchingFeed:
    """Wraps a `Feed` and reads one batch in advance. Its saved state ignores that batch, so a resume reads it again."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._reader = ThreadPoolExecutor(max_workers=1, thread_name_prefix="prefetch")
        self._pending: Future[_PrefetchedBatch] | None = None
        self._state = feed.state_dict()
        self.epochs = feed.epochs

    def next(self) -> list[Example]:
        """Return the next global batch, and start to read the one after it."""
        if self._pending is None:
            self._pending = self._reader.submit(self._read)
        batch = self._pending.result()
        self.epochs = batch.epochs
        self._state = batch.feed_state
        self._pending = self._reader.submit(self._read)
        return batch.examples

    def _read(self) -> _PrefetchedBatch:
        examples = self._feed.next()
        return _PrefetchedBatch(examples, epochs=self._feed.epochs, feed_state=self._feed.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._pending is not None:
            wait([self._pending])  # the thread must not move the feed once its state is loaded
        self._feed.load_state_dict(state)
        self._pending = None
        self._state = state
        self.epochs = self._feed.epochs

    def close(self) -> None:
        self._reader.shutdown()
