"""Implements `treadle predict`, which labels a file with a classifier, or scores it with a reward model."""
