"""The `tensor.dlpack-*` rules, which exchange tensors with a runtime in the same process."""
