"""Operator lists of reduced builds: parsers for each format, and coverage of models."""
