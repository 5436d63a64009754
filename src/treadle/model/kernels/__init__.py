"""Float32 kernels for x86 CPUs, compiled at first use. Whoever calls one asks `trust.suits` first, and has another way."""
