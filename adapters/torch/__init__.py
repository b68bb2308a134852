"""The PyTorch adapter. Importing this package does not import torch; importing `target` does."""
