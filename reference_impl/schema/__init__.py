"""Operator schemas: the data model, parsing, formatting, inference and matching."""
