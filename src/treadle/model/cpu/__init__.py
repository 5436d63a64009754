"""The C++ kernels for x86 CPUs, and the choice between our matmul and torch's."""
