"""The CUDA runner: Triton attention over the paged cache, compiled layers and CUDA graphs."""
