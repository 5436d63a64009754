"""Gives completions their rewards, from built-in rewards, users' functions and reward models."""
