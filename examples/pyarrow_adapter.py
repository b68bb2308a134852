"""The tensors of Apache Arrow (`pip install pyarrow`), through DLPack alone."""

import pyarrow


class Arrow:
    name = "pyarrow"
    version = pyarrow.__version__
    has_read_only_tensors = True

    def import_dlpack(self, producer):
        return pyarrow.Tensor.from_dlpack(producer)

    def read_values(self, tensor):
        return tensor.to_numpy()
