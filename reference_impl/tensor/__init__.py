"""Tensor metadata, and the checks and index arithmetic that kernels rely on."""
