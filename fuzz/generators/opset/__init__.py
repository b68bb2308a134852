"""Generators for the opset suite."""
