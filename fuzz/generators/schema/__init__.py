"""Generators for the schema suite."""
