"""Finds and loads models, tokenizers and LoRA adapters. `source.py` is the place to start."""
