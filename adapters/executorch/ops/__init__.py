"""The operator backend for ExecuTorch kernels."""
