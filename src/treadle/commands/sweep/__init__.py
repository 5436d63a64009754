"""`treadle sweep`: trains a grid of settings with successive halving. Start at command.py."""
