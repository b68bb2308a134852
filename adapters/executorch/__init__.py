"""The ExecuTorch adapter: the headers and library of its wheel, through a C++ shim."""
