"""Decides the order of the examples: epochs, mixing, splits, streaming and prefetching."""
