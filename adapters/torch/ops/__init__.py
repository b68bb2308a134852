"""The `OperatorBackend` for PyTorch's built-in and custom operators."""
