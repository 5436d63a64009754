"""treadle trains language models."""
