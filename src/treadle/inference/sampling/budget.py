"""How much memory the sampler's key-value cache may take."""

from treadle.inference.native.cache import default_budget, free_budget, training_bytes

__all__ = ["default_budget", "free_budget", "training_bytes"]
