"""Inference servers as samplers. Only the `vllm` modules know one server's protocol."""
