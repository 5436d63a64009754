"""The ways to split a model over ranks. `preparing/placement.py` applies them in order."""
