"""Puts a model's layers, or their MLPs and norms, under torch.compile, and checks the result."""
