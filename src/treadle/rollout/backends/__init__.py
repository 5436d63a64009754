"""Backends answer the dialogues' requests: in the trainer's own processes, or on Ray workers or a server."""
