"""The global function table and the tensors of TVM FFI (`pip install apache-tvm-ffi`)."""

import tvm_ffi

from opconform import RefusedError


class TvmFfi:
    name = "tvm-ffi"
    version = tvm_ffi.__version__

    def __init__(self):
        self._handles = {}

    def register_function(self, name, function):
        try:
            tvm_ffi.register_global_func(name, function)
        except RuntimeError as error:
            raise RefusedError(error) from None

    def override_function(self, name, function):
        tvm_ffi.register_global_func(name, function, override=True)

    def remove_function(self, name):
        tvm_ffi.remove_global_func(name)

    def has_function(self, name):
        return tvm_ffi.get_global_func(name, allow_missing=True) is not None

    def list_functions(self):
        return tvm_ffi.registry.list_global_func_names()

    def call_function(self, name, arguments):
        return arguments.apply(lambda *values: tvm_ffi.get_global_func(name)(*values))

    def hold_function(self, name):
        self._handles[name] = tvm_ffi.get_global_func(name)

    def call_held_function(self, name, arguments):
        return arguments.apply(self._handles[name])

    def import_dlpack(self, producer):
        return tvm_ffi.from_dlpack(producer)
