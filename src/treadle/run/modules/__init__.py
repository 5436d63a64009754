"""Implements `treadle.fit`, which runs the same loop on a user's own module, data set and loss."""
