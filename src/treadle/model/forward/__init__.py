"""Cuts a batch into micro-batches, and runs a prepared model on each. Start at logprob_model.py."""
