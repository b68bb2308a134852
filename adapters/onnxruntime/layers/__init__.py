"""The layered schema registry of an ONNX Runtime source tree, compiled with a shim."""
