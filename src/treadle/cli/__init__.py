"""Parses the flags of the `treadle` command, calls the Python API, and turns its errors into exit statuses."""
