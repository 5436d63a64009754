"""Turns rows into texts and conversations, and renders conversations as text with the chat template."""
