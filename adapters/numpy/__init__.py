"""The NumPy adapter: contiguity, indexing and views."""
