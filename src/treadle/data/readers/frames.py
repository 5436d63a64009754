"""Reads the rows of a pandas or polars DataFrame, or of an Arrow table."""

from typing import TYPE_CHECKING, TypeAlias, TypeGuard

from treadle.errors import InputError

if TYPE_CHECKING:
    import pandas
    import polars
    import pyarrow

Frame: TypeAlias = "pandas.DataFrame | polars.DataFrame | pyarrow.Table"


def is_frame(source: object) -> TypeGuard[Frame]:
    """Return whether the source is a DataFrame or an Arrow table, without importing their libraries."""
    return hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns")


def frame_rows(frame: Frame) -> list[dict[str, object]]:
    """Return a dict for each row, with None for a missing cell."""
    if hasattr(frame, "notna"):
        return _pandas_rows(frame)
    if hasattr(frame, "to_pylist"):  # Arrow
        return frame.to_pylist()
    return frame.to_dicts()  # polars


def _pandas_rows(frame: "pandas.DataFrame") -> list[dict[str, object]]:
    """Return the rows of a pandas DataFrame, without its index."""
    repeated = frame.columns[frame.columns.duplicated()]
    if not repeated.empty:
        names = ", ".join(map(repr, repeated))
        raise InputError(f"The DataFrame has two columns named {names}. Rename one.")
    cells = frame.astype(object)  # a numeric column would turn None back into NaN
    cells = cells.where(frame.notna(), None)
    return cells.to_dict("records")
