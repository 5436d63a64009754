"""The check of whether the paged cache samples a model correctly."""

from treadle.inference.native.probe import fallback_reason as why_not_paged

__all__ = ["why_not_paged"]
