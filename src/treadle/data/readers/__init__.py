"""Reads rows from files, hub data sets and Python objects."""
