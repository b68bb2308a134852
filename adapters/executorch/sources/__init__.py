"""The origins of kernels: the wheel, a kernel library, or a source tree."""
