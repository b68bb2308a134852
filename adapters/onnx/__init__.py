"""The ONNX adapter: the schema registry and the model checker."""
