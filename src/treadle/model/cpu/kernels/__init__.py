"""C++ kernels for x86 CPUs, and the calls into them. Attention's calls are in `model/attention/cpu_kernel.py`."""
