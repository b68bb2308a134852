"""An operator backend for NumPy's functions: `opconform ops --runtime numpy_backend.py`."""

import numpy as np

from opconform import RefusedError
from opconform.contracts import (
    REDZONE_BYTES,
    ExecutionResult,
    OperatorParameter,
    OperatorSchema,
    OutputValue,
)

X, Y = OperatorParameter("x", "Tensor"), OperatorParameter("y", "Tensor")
AXIS = OperatorParameter("axis", "int")
VIEW = OperatorParameter("x", "Tensor", aliases=frozenset({"a"}))
OUT = OperatorParameter("out", "Tensor", aliases=frozenset({"a"}), is_written=True)


def compute_cumsum(x, axis):
    """Accumulate narrow floats in float32. `np.cumsum` does not, and so fails `ops.precision`."""
    if "float" in x.dtype.name and x.itemsize <= 2:
        return np.cumsum(x.astype(np.float32), axis).astype(x.dtype)
    return np.cumsum(x, axis)


# By name: the function, its parameters and its results.
OPERATORS = {
    "numpy::add": (np.add, (X, Y), (X,)),
    "numpy::argmax": (np.argmax, (X, AXIS), (X,)),
    "numpy::copyto": (np.copyto, (OUT, X), ()),
    "numpy::cumsum": (compute_cumsum, (X, AXIS), (X,)),
    "numpy::matmul": (np.matmul, (X, Y), (X,)),
    "numpy::sort": (np.sort, (X, AXIS), (X,)),
    "numpy::transpose": (np.transpose, (VIEW,), (VIEW,)),
}


class NumPyBackend:
    name = "numpy"
    version = np.__version__

    def list_operators(self):
        return [OperatorSchema(name, *signature) for name, (_, *signature) in OPERATORS.items()]

    def execute_call(self, call, inputs, config):
        function, parameters, results = OPERATORS[call.operator]
        storages, arrays = {}, {}
        for slot, buffer in inputs.items():
            is_shared = buffer.storage_slot is not None
            storages[slot] = storages[buffer.storage_slot] if is_shared else bytearray(buffer.image)
            arrays[slot] = create_view(buffer, storages[slot])
        arguments = {**call.arguments, **{name: array for (name, _), array in arrays.items()}}
        try:
            with np.errstate(all="ignore"):
                output = function(*[arguments[parameter.name] for parameter in parameters])
        except (TypeError, ValueError, OverflowError) as error:
            raise RefusedError(error) from None
        written_slots = [(parameter.name, -1) for parameter in parameters if parameter.is_written]
        return ExecutionResult(
            results=[describe_array(np.asarray(output), arrays)] if results else [],
            written={slot: describe_array(arrays[slot], {}) for slot in written_slots},
            images={slot: bytes(storage) for slot, storage in storages.items()},
        )


def create_view(buffer, storage):
    """Return the array that `buffer` describes, as a view of `storage`."""
    itemsize = np.dtype(buffer.dtype).itemsize
    offset = REDZONE_BYTES + buffer.offset * itemsize
    strides = [stride * itemsize for stride in buffer.strides]
    return np.ndarray(buffer.sizes, buffer.dtype, storage, offset, strides)


def describe_array(array, arguments):
    """Describe `array`, and which of `arguments` it shares memory with."""
    aliases = [slot for slot, other in arguments.items() if np.may_share_memory(array, other)]
    return OutputValue(
        slot=(0, -1),
        kind="Tensor",
        dtype=array.dtype.name,
        sizes=array.shape,
        strides=tuple(stride // array.itemsize for stride in array.strides),
        values=array.copy(),
        aliased_arguments=tuple(aliases),
    )
