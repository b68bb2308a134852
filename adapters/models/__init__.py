"""Readers that find the operators that a saved model requires, without running it."""
