"""Float32 kernels for x86 CPUs, compiled at first use. A caller asks `trust.suits` first, and has another way."""
