"""Readers, chat rendering, the token cache, data order and the forest planner."""
