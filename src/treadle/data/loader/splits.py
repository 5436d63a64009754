"""Holds out validation and test shares of a source. The split ignores the seed, so runs can be compared."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle.data.loader.order import permuted
from treadle.data.tokenized.preprocessing import PLAIN_TEXT
from treadle.data.tokenized.table import Table
from treadle.data.tokenized.views import GAP, LazyExamples, TableExamples, Windows


@dataclass(frozen=True)
class Split:
    """The examples of one source, divided into three parts."""

    train: LazyExamples
    valid: LazyExamples
    test: LazyExamples


def indices_with_gaps(table: Table) -> NDArray[np.int64]:
    """Return the indices of the table's examples in the order of their rows, with a `GAP` for each left-out row."""
    indices = np.arange(len(table.row_ids))
    gap_positions = np.searchsorted(table.row_ids, table.findings.left_out)
    return np.insert(indices, gap_positions, GAP)


def split_rows(table: Table, indices: NDArray[np.int64] | None, *, valid_share: float, test_share: float) -> Split:
    """Hold out random rows. `indices` may come from `indices_with_gaps`, and only the training part keeps the gaps."""
    if table.is_document.any():
        return _split_documents_and_chats(table, valid_share=valid_share, test_share=test_share)
    if indices is None:
        indices = np.arange(len(table.row_ids))
    parts = _random_parts(len(indices), valid_share=valid_share, test_share=test_share)
    train, valid, test = (indices[part] for part in parts)
    return Split(
        train=TableExamples(table, train),
        valid=TableExamples(table, valid[valid != GAP]),
        test=TableExamples(table, test[test != GAP]),
    )


def _split_documents_and_chats(table: Table, *, valid_share: float, test_share: float) -> Split:
    """Hold out the shares of the documents and also of the chats, so that an evaluation has both."""
    chats = np.flatnonzero(~table.is_document)
    chat_parts = [chats[part] for part in _random_parts(len(chats), valid_share=valid_share, test_share=test_share)]
    window_parts = _parts_of_windows(table, valid_share=valid_share, test_share=test_share)
    by_role = zip(_keeping_some_to_train(chat_parts), _keeping_some_to_train(window_parts), strict=True)
    train, valid, test = (np.union1d(of_chats, of_documents) for of_chats, of_documents in by_role)
    return Split(train=TableExamples(table, train), valid=alternating(table, valid), test=alternating(table, test))


def _parts_of_windows(table: Table, *, valid_share: float, test_share: float) -> list[NDArray[np.int64]]:
    """Deal the documents among chats into the three parts as `split_documents` does, but without cutting a window."""
    windows = np.flatnonzero(table.is_document)
    rows = table.row_ids[windows]
    documents = np.unique(rows)
    has_too_few = _has_too_few(len(documents), valid_share=valid_share, test_share=test_share)
    if has_too_few or PLAIN_TEXT in table.findings.shapes:
        parts = _consecutive_parts(len(windows), valid_share=valid_share, test_share=test_share)
        return [windows[part] for part in parts]
    document_parts = _random_parts(len(documents), valid_share=valid_share, test_share=test_share)
    return [windows[np.isin(rows, documents[part])] for part in document_parts]


def _keeping_some_to_train(parts: list[NDArray[np.int64]]) -> list[NDArray[np.int64]]:
    """Return the three parts as they are, or with nothing held out if that would leave nothing to train on."""
    train, valid, test = parts
    if len(train):
        return parts
    nothing = np.arange(0)
    return [np.union1d(valid, test), nothing, nothing]


def alternating(table: Table, indices: NDArray[np.int64]) -> TableExamples:
    """Return the examples at these indices with chats and documents in turn, so that the first few have both."""
    is_document = table.is_document[indices]
    place_in_own_kind = np.where(is_document, np.cumsum(is_document), np.cumsum(~is_document))
    return TableExamples(table, indices[np.argsort(place_in_own_kind, kind="stable")])


def split_documents(table: Table, window: int, *, valid_share: float, test_share: float) -> Split:
    """Hold out random documents of pretraining text. Of plain text files, or too few documents, hold out the end."""
    bounds = table.sample_bounds
    document_count = len(bounds) - 1
    has_too_few = _has_too_few(document_count, valid_share=valid_share, test_share=test_share)
    is_plain_text = list(table.findings.shapes) == [PLAIN_TEXT]
    parts = []
    if has_too_few or is_plain_text:
        for tokens in _consecutive_parts(len(table.tokens), valid_share=valid_share, test_share=test_share):
            clipped = np.clip(bounds, tokens.start, tokens.stop)
            parts.append(Windows.between(table, starts=clipped[:-1], ends=clipped[1:], length=window))
    else:
        for documents in _random_parts(document_count, valid_share=valid_share, test_share=test_share):
            parts.append(Windows.between(table, starts=bounds[documents], ends=bounds[documents + 1], length=window))
    train, valid, test = parts
    return Split(train=train, valid=valid, test=test)


def _has_too_few(document_count: int, *, valid_share: float, test_share: float) -> bool:
    """Return whether a share is less than one of the documents."""
    return any(0 < share * document_count < 1 for share in (valid_share, test_share))


def _random_parts(count: int, *, valid_share: float, test_share: float) -> list[NDArray[np.int64]]:
    """Deal `range(count)` at random into a training, a validation and a test part, each in ascending order."""
    order = permuted(np.arange(count), count, seed=0)
    parts = _consecutive_parts(count, valid_share=valid_share, test_share=test_share)
    return [np.sort(order[part]) for part in parts]


def _consecutive_parts(count: int, *, valid_share: float, test_share: float) -> list[slice]:
    """Cut `range(count)` into a training, a validation and a test part, in this order."""
    valid_size = _size_of_share(valid_share, count)
    test_size = _size_of_share(test_share, count)
    train_end = max(count - valid_size - test_size, 0)
    valid_end = train_end + valid_size
    return [slice(0, train_end), slice(train_end, valid_end), slice(valid_end, count)]


def _size_of_share(share: float, count: int) -> int:
    if not share:
        return 0
    return max(1, round(share * count))
