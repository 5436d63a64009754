"""Hugging Face models: loading, forest attention, the scoring head, LoRA and export."""
