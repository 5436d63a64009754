"""The CUDA runner: Triton attention over the paged cache, compiled layers and CUDA graphs."""

PATH = "Triton decoding"
DEVICES = ("cuda",)  # Tests put the CPU here, where Triton's interpreter runs the kernels.
