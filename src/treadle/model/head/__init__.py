"""The output head, which turns hidden states into log-probs a few rows at a time. Start at chunked.py."""
