"""The kinds of reward that `rewards.py` combines."""
