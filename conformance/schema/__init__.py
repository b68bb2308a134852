"""The schema suite: parsing, printing, inference and signature matching."""
