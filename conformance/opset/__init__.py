"""The opset suite: resolving an operator's version and kernel for an opset."""
