"""Comparison of an operator with a more precise computation of the same results."""
