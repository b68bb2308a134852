"""Execution of Triton kernels on the CPU, with exact memory checks. `session` is the interface."""
