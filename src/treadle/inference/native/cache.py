"""An old import path."""

from treadle.model.memory.formula import training_bytes

__all__ = ["training_bytes"]
