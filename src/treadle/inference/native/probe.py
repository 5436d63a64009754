"""An old import path."""

from treadle.inference.sampling.probe import why_not_paged as fallback_reason

__all__ = ["fallback_reason"]
