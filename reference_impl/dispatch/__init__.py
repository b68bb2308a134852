"""Registration and dispatch."""
