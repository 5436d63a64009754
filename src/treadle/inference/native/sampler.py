"""An old import path."""

from treadle.inference.sampling.sampler import Sampler as NativeSampler

__all__ = ["NativeSampler"]
