"""Turns files and data sets into batches of token ids with loss masks. `corpus.py` is the entry point."""
