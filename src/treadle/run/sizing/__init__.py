"""Sizing a run: its default micro-batch, and the memory and time that `treadle plan` reports.

The terms themselves are in model/memory/formula.py. This package applies them to a task's models, data and hardware.
"""
