"""Stateless case generators, each a function of a `Source`, and their feature extractors."""
