"""Reads the rows of Parquet and Arrow files, a batch at a time."""

from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from treadle.data.readers.class_names import class_names_of_metadata
from treadle.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Row

_MAX_BATCH_ROWS = 256
_BUFFER_BYTES = 1 << 20


def parquet_rows(stream: IO[bytes] | pa.NativeFile, name: str, *, skip_bad_rows: bool) -> Iterator[Row]:
    """Yield the rows of a Parquet file.

    A few kilobytes of Parquet can expand to gigabytes, so the metadata decides how many rows are decoded at once.
    """
    file = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    text_columns = _text_columns(file)
    rows_before = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        mean_bytes = _largest_mean_cell_bytes(group, text_columns)
        # When bad rows are skipped, the group is decoded all the same, so that its good rows are kept.
        if mean_bytes > MAX_ROW_CHARACTERS and not skip_bad_rows:
            where = f"{name}, rows {rows_before + 1} to {rows_before + group.num_rows}"
            cause = f"{TOO_LARGE} (by the file's metadata, a column has {mean_bytes:,} bytes for each row)"
            yield Row(where, BadRow(cause))
        batches = file.iter_batches(_batch_size(group), [index])
        yield from _batch_rows(batches, name, rows_before=rows_before)
        rows_before += group.num_rows


def _text_columns(file: pq.ParquetFile) -> list[int]:
    """Return the indices of the columns that hold strings, including those nested in lists and structs."""
    indices = []
    for index in range(file.metadata.num_columns):
        if file.schema.column(index).logical_type.type == "STRING":
            indices.append(index)
    return indices


def _largest_mean_cell_bytes(group: pq.RowGroupMetaData, columns: list[int]) -> int:
    """Return the mean size of a cell in the largest of these columns of a row group."""
    sizes = [group.column(index).total_uncompressed_size for index in columns]
    return max(sizes, default=0) // max(group.num_rows, 1)


def _batch_size(group: pq.RowGroupMetaData) -> int:
    """Return how many rows of a row group to decode at once, so that a batch is about as large as one row may be."""
    row_bytes = 0
    for index in range(group.num_columns):
        row_bytes += _estimate_cell_bytes(group.column(index), group.num_rows)
    rows_that_fit = MAX_ROW_CHARACTERS // max(row_bytes, 1)
    return min(max(rows_that_fit, 1), _MAX_BATCH_ROWS)


def _estimate_cell_bytes(column: pq.ColumnChunkMetaData, row_count: int) -> int:
    """Estimate a cell's size as the column's mean, or as its whole dictionary, since any row can repeat an entry."""
    share = 1 / max(row_count, 1)
    if column.has_dictionary_page:
        dictionary_bytes = column.data_page_offset - column.dictionary_page_offset
        dictionary_share = dictionary_bytes / max(column.total_compressed_size, 1)
        share = max(share, dictionary_share)
    return int(column.total_uncompressed_size * share)


def arrow_rows(stream: IO[bytes] | pa.NativeFile, name: str, *, random_access: bool) -> Iterator[Row]:
    """Yield the rows of Arrow's file format (`random_access`), or of its stream format, which `datasets` saves."""
    if not random_access:
        return _batch_rows(pa.ipc.open_stream(stream), name)
    file = pa.ipc.open_file(stream)
    batches = map(file.get_batch, range(file.num_record_batches))
    return _batch_rows(batches, name)


def _batch_rows(batches: Iterable[pa.RecordBatch], name: str, rows_before: int = 0) -> Iterator[Row]:
    number = rows_before
    for batch in batches:
        column_names = batch.schema.names
        class_names = class_names_of_metadata(batch.schema.metadata)
        for start in range(0, len(batch), _MAX_BATCH_ROWS):
            part = batch.slice(start, _MAX_BATCH_ROWS)
            columns = [_python_cells(column) for column in part.columns]
            for cells in zip(*columns, strict=True):
                number += 1
                value = dict(zip(column_names, cells, strict=True))
                yield Row(f"{name}, row {number}", value, columnar=True, class_names=class_names)


def _python_cells(column: pa.Array) -> list[object]:
    """Convert a column to Python values. One that Python cannot hold, such as dates past 9999, is left empty."""
    try:
        return column.to_pylist()
    except UnicodeError:  # this kind of ValueError means damaged text, which must not pass as empty
        raise
    except (OverflowError, ValueError):
        return [None] * len(column)
