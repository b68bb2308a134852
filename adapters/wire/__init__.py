"""A target in any language: JSON lines on a program's standard input and output."""
