"""Sampling from a model in this process."""

from treadle.inference.native.sampler import NativeSampler as Sampler

__all__ = ["Sampler"]
