"""Resolution of an opset to an operator version, and of that version to a kernel."""
