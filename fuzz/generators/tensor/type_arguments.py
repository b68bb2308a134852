"""Arguments for the checks of a tensor's type: its backend and its dtype."""

from collections.abc import Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.generators.tensor import layouts
from opconform.fuzz.generators.tensor.calls import Argument, Arguments
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl import Tensor, count_bytes
from opconform.reference_impl.tensor.dtypes import get_dtypes_of_kind
from opconform.reference_impl.tensor.layout import Ints

_COMMON_DTYPES = (
    "float32",
    "uint8",
    "float64",
    "int64",
    "float16",
    "bfloat16",
    "int32",
    "int8",
    "bool",
)
_UNQUANTIZED_DTYPES = tuple(
    name for name in layouts.ALL_DTYPES if name not in get_dtypes_of_kind("quantised")
)
_BACKEND_DTYPES = {
    "CPU": _UNQUANTIZED_DTYPES,
    "Meta": _COMMON_DTYPES,
    "SparseCPU": (*_COMMON_DTYPES, "int16", "complex64"),
    "QuantizedCPU": ("qint8", "quint8", "qint32"),
    "SparseCsrCPU": _COMMON_DTYPES,
    "MkldnnCPU": ("float32", "uint8"),
    "CUDA": _COMMON_DTYPES,
}
_BACKENDS = (*expand_weights(("CPU", 3), ("Meta", 1), ("SparseCPU", 2)), *_BACKEND_DTYPES)
_BACKEND_RANKS = {"SparseCsrCPU": (2,), "MkldnnCPU": (1, 2)}
_DEFAULT_RANKS = (1, 2, 0, 3)
_NON_TENSORS: tuple[Argument, ...] = (1, (1, 2), "tensor", 1.5, None)


def generate_tensor_type(source: Source) -> tuple[str, str]:
    """Generate a backend, and a dtype that it supports."""
    backend = source.choice(_BACKENDS)
    dtypes = _BACKEND_DTYPES[backend]
    return backend, source.choice(dtypes if source.chance(0.3) else dtypes[:3])


def _generate_similar_type(source: Source, backend: str, dtype: str) -> tuple[str, str]:
    """Generate a type in which `backend`, `dtype`, both or neither is drawn again."""
    change = source.choice(("none", "dtype", "backend", "both"))
    if change == "none":
        return backend, dtype
    if change == "dtype":
        return backend, source.choice(_BACKEND_DTYPES[backend])
    if change == "backend":
        backends = [name for name, dtypes in _BACKEND_DTYPES.items() if dtype in dtypes]
        return source.choice(backends), dtype
    return generate_tensor_type(source)


def _generate_tensor_of_type(source: Source, backend: str, dtype: str) -> Tensor:
    sizes = layouts.generate_shape(source, _BACKEND_RANKS.get(backend, _DEFAULT_RANKS), huge=False)
    if backend in ("CPU", "Meta"):
        return replace(layouts.generate_tensor_with_sizes(source, sizes, dtype), key=backend)
    if backend != "SparseCPU":
        return Tensor(backend, dtype=dtype, sizes=sizes)
    dense_dims = source.integer(0, max(len(sizes) - 1, 0))
    sparse_sizes = sizes[: len(sizes) - dense_dims]
    nnz = 0 if 0 in sparse_sizes else source.choice((1, 2, 0, 5))
    return Tensor(backend, dtype=dtype, sizes=sizes, nnz=nnz, dense_dims=dense_dims)


def generate_type_pair(source: Source) -> Arguments:
    """Generate two tensors of equal or similar types."""
    tensor_type = generate_tensor_type(source)
    tensor = _generate_tensor_of_type(source, *tensor_type)
    other_type = _generate_similar_type(source, *tensor_type)
    return tensor, _generate_tensor_of_type(source, *other_type)


def generate_type_query(source: Source) -> Arguments:
    """Generate a value, which is usually a tensor, and a backend and dtype to test it for."""
    tensor_type = generate_tensor_type(source)
    if source.chance(0.1):
        value = source.choice(_NON_TENSORS)
    else:
        value = _generate_tensor_of_type(source, *tensor_type)
    return value, *_generate_similar_type(source, *tensor_type)


_BYTE_LIMIT_DELTAS = expand_weights((1, 1), (0, 2), (-1, 1))


def generate_tensor_list(source: Source) -> Arguments:
    """Generate a byte limit followed by tensors. The limit is within 1 of some subset's total."""
    types = [generate_tensor_type(source)]
    types += [_generate_similar_type(source, *types[0]) for _ in source.repeat(2, 0.6)]
    tensors = [
        _generate_tensor_of_type(source, *source.choice(types)) for _ in source.repeat(8, 0.8)
    ]
    subset_bytes = sum(count_bytes(tensor) for tensor in tensors if not source.chance(0.6))
    return max(subset_bytes + source.choice(_BYTE_LIMIT_DELTAS), 0), *tensors


def generate_granularity_and_tensor_list(source: Source) -> Arguments:
    return source.chance(0.5), *generate_tensor_list(source)


_CONVOLUTION_VARIATIONS = ("none", "bias shape", "dtype", "backend", "non-tensor", "layout")
_BIAS_INDEX = 2


def generate_convolution(source: Source) -> Arguments:
    """Generate a compatible input, weight and bias, and then change at most one of them."""
    in_channels = source.choice((1, 2))
    out_channels = source.choice((2, 3, 1, 9))
    batch_size = source.choice((1, 2))
    shapes: list[Ints] = [
        (batch_size, in_channels, 4, 4),
        (out_channels, in_channels, 3, 3),
        (out_channels,),
    ]
    variation = source.choice(_CONVOLUTION_VARIATIONS)
    index = source.integer(0, len(shapes) - 1)
    if variation == "bias shape":
        invalid_shapes = ((out_channels - 1,), (1,), (out_channels + 1,), (), (1, out_channels))
        shapes[_BIAS_INDEX] = source.choice(invalid_shapes)
    arguments: list[Argument] = [Tensor(sizes=sizes) for sizes in shapes]
    if variation == "dtype":
        arguments[index] = Tensor(dtype=source.choice(_COMMON_DTYPES[1:]), sizes=shapes[index])
    elif variation == "backend":
        backend = source.choice(("Meta", "SparseCPU", "MkldnnCPU"))
        arguments[index] = Tensor(backend, sizes=shapes[index])
    elif variation == "non-tensor":
        arguments[index] = source.choice(_NON_TENSORS)
    elif variation == "layout":
        arguments[index] = layouts.generate_tensor_with_sizes(source, shapes[index], "float32")
    if variation != "bias shape" and index != _BIAS_INDEX and source.chance(0.3):
        arguments[_BIAS_INDEX] = None
    return tuple(arguments)


class StateView(Struct, frozen=True, omit_defaults=True):
    """The layout of a tensor that restores a random generator's state.

    The layout is relative to the size of a state, which depends on the target.
    """

    key: str = "CPU"
    dtype: str = "uint8"
    states_before: int = 0
    """The row index, if the tensor is one row of a stack of states."""
    bytes_before: int = 0
    step: int = 1
    extra_bytes: int = 0
    as_row: bool = False
    substitute_text: str | None = field(default=None, name="instead")
    """A string to pass instead of a tensor."""

    def build_argument(self, state_bytes: int) -> Argument:
        """Return the argument for a target whose generator state has `state_bytes` bytes."""
        size = state_bytes + self.extra_bytes
        sizes = (1, size) if self.as_row else (size,)
        strides = (size * self.step, self.step) if self.as_row else (self.step,)
        offset = self.states_before * state_bytes + self.bytes_before
        tensor = Tensor(self.key, dtype=self.dtype, sizes=sizes, strides=strides, offset=offset)
        return self.substitute_text or tensor

    def __str__(self) -> str:
        if self.substitute_text:
            return f"a generator's state is set to {self.substitute_text!r}"
        conditions = {
            f"on {self.key}": self.key != "CPU",
            f"as row {self.states_before} of a stack of states": self.states_before,
            f"at offset {self.bytes_before}": self.bytes_before,
            f"with stride {self.step}": self.step != 1,
            f"{self.extra_bytes:+} elements in length": self.extra_bytes,
            "with a leading dim of size 1": self.as_row,
        }
        phrases = [f"a {self.dtype} tensor"]
        phrases += [phrase for phrase, applies in conditions.items() if applies]
        return f"a generator is given its own state in {', '.join(phrases)}"


_EXTRA_BYTE_COUNTS = expand_weights((0, 8), (1, 1), (-1, 1), (64, 1))
_STATE_BACKENDS = expand_weights(("CPU", 2), ("Meta", 1), ("SparseCPU", 1), ("MkldnnCPU", 1))


def _generate_state_view(source: Source) -> StateView:
    if source.chance(0.03):
        return StateView(substitute_text="state")
    view = StateView(extra_bytes=source.choice(_EXTRA_BYTE_COUNTS), as_row=source.chance(0.2))
    if source.chance(0.3):
        backend = source.choice(_STATE_BACKENDS)
        dtype = source.choice(("int8", "uint8", "float32", "bool"))
        return replace(view, key=backend, dtype="uint8" if backend == "MkldnnCPU" else dtype)
    return replace(
        view,
        states_before=source.choice((1, 2, 200)) if source.chance(0.1) else 0,
        bytes_before=source.choice((1, 8)) if source.chance(0.05) else 0,
        step=2 if source.chance(0.15) else 1,
    )


def _extract_state_view_features(view: StateView) -> Iterator[str]:
    """Yield a feature for each field of `view` that differs from its default."""
    yield "generator-state"
    default_view = StateView()
    for name, stored_name in zip(
        view.__struct_fields__, view.__struct_encode_fields__, strict=True
    ):
        if getattr(view, name) != getattr(default_view, name):
            yield "offset" if name.endswith("_before") else stored_name.replace("_", "-")


STATE_VIEWS = GeneratedCases(
    CaseKind(StateView, _extract_state_view_features), _generate_state_view
)
