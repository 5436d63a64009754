"""Rollouts of many turns: tools, environments, and the tokens between replies."""
