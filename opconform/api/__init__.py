"""The Python API. The package `opconform` exports its functions."""
