"""`treadle export` writes a Hugging Face folder or a GGUF file, and may upload it."""
