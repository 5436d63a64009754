"""Dialogues of several calls: with tools, with an environment, or through a user's agent."""
