"""The processes in which a target runs, and their supervision."""
