"""Generators for the dispatch suite."""
