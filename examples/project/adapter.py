import tinytensor

from opconform import TensorDialect


class TinyTensor:
    name = "tinytensor"
    tensor_dialect = TensorDialect(scalar_has_dim=False)  # a deliberate difference

    def has_dim(self, tensor, dim):
        return tinytensor.has_dim(tensor.sizes, dim)

    def is_contiguous(self, tensor):
        return tinytensor.is_contiguous(tensor.sizes, tensor.strides)
