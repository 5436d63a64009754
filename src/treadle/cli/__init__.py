"""The commands: argument parsing and exit statuses over the Python API."""
