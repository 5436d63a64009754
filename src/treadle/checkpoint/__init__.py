"""Writes and reads checkpoints. A checkpoint becomes complete by the atomic rename in `Snapshot._commit`."""
