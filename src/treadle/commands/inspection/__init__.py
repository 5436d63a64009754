"""Implements `treadle inspect`, which shows the data as the model will see it."""
