"""How inputs are found: sources, generators, search, shrinking and supervised workers."""
