"""The operator backend of ONNX Runtime, which executes each call as a one-node model."""
