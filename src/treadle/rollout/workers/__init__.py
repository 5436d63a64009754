"""Rollout workers on Ray, and how weights reach them."""
