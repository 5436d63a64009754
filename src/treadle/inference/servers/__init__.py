"""Samples on a vLLM or SGLang server, over HTTP. `server.py` is the place to start."""
