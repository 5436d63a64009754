"""Turns texts and conversations into token ids, and keeps those in the token cache."""
