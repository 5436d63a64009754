"""Implements `treadle generate --data FILE --to FILE`: sample replies to each prompt, score them, and keep some."""
