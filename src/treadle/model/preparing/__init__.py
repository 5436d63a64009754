"""Turns a stock model into the one that a run uses. Start at `prepare_model`, in prepare.py."""
