"""Recurrent and convolutional layers on the forest: each segment starts from the state that its parent left.

Start at `operations.py`, which lists the functions of `transformers` that are replaced.
"""
