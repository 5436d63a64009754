"""Reads the rows of a classifier: a text, a pair of texts or a conversation, and its label."""
