"""Generators for the allowlist suite."""
