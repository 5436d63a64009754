"""Implements `treadle verify`, which compares short real runs with a plain training loop and with each other."""
