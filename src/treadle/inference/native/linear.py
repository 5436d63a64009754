"""An old import path."""

from treadle.inference.sampling.runners.few_rows import few_row_forwards

__all__ = ["few_row_forwards"]
