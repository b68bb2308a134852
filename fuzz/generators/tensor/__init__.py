"""Generators for the tensor suite."""
