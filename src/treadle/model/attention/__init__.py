"""Attention: one description of the mask, its plain reference, and one fast form for each device.

Start at `ranges.py`, which has the description. `dispatch.py` chooses the form that computes it.
"""
