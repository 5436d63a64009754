"""Faster forms of norms, MLPs, adapters and rotary embeddings. `preparing/fusing.py` gives them to a model."""
