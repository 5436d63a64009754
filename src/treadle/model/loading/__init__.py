"""Finding and loading models, tokenizers and LoRA adapters."""
