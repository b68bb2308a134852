"""The operator arguments that ONNX Runtime's type reduction applies to."""

from collections.abc import Iterable, Iterator, Mapping

from .model import COMBINED_TYPES, UNTYPED, KernelRequirement

Slot = tuple[str, int]
"""A key of an entry's JSON and an index: `("inputs", 0)`."""
AllowedTypes = Mapping[Slot, frozenset[str]]
"""The types that an entry allows. An absent slot allows every type, except for `TRIPLE`."""

INPUT_0 = ("inputs", 0)
INPUT_1 = ("inputs", 1)
OUTPUT_0 = ("outputs", 0)
TRIPLE = ("custom", 0)
"""OneHot's slot, which holds three types at once, joined by commas."""
REGISTRATION = ("", 0)
"""The slot for a kernel's registered type, if its operator has no reducible slots."""

# Maps ONNX type names to the C++ names that a list can use.
CPP_TYPES = {
    "float": "float",
    "uint8": "uint8_t",
    "int8": "int8_t",
    "uint16": "uint16_t",
    "int16": "int16_t",
    "int32": "int32_t",
    "int64": "int64_t",
    "string": "std::string",
    "bool": "bool",
    "float16": "MLFloat16",
    "double": "double",
    "uint32": "uint32_t",
    "uint64": "uint64_t",
    "bfloat16": "BFloat16",
    "float8e4m3fn": "Float8E4M3FN",
    "float8e4m3fnuz": "Float8E4M3FNUZ",
    "float8e5m2": "Float8E5M2",
    "float8e5m2fnuz": "Float8E5M2FNUZ",
}
KERNEL_TYPES = CPP_TYPES | {
    "int4": "Int4x2",
    "uint4": "UInt4x2",
    "int2": "Int2x4",
    "uint2": "UInt2x4",
    "float4e2m1": "Float4E2M1x2",
    "float8e8m0": "Float8E8M0",
}
"""`CPP_TYPES`, plus the types that an entry can name but `!globally_allowed_types` cannot."""

_SHAPE_ARITHMETIC = "Add Concat Div Equal Greater Less Mul Neg Sub"
_GROUPS: list[tuple[str, tuple[Slot, ...], str]] = [
    ("ai.onnx", (INPUT_0,), _SHAPE_ARITHMETIC),
    (
        "ai.onnx",
        (INPUT_0,),
        """Abs ArgMax ArgMin AveragePool BatchNormalization BitShift Ceil Clip Conv CumSum
        DequantizeLinear Exp Expand Floor Gemm IsNaN Log LogSoftmax LpNormalization MatMul Max
        MaxPool Mean Min NonZero Pad QLinearConv QLinearMatMul Range Reciprocal ReduceL1 ReduceL2
        ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare Relu Resize ReverseSequence RoiAlign Round Scatter ScatterElements
        ScatterND Shrink Sigmoid Sign Sin Softmax Split SplitToSequence Sqrt Sum Tanh TopK
        Transpose Unique""",
    ),
    ("ai.onnx", (INPUT_0, INPUT_1), "Gather GatherElements Pow Slice"),
    ("ai.onnx", (INPUT_0, OUTPUT_0), "Cast"),
    ("ai.onnx", (INPUT_1,), "Where"),
    (
        "ai.onnx",
        (OUTPUT_0,),
        """ConstantOfShape DynamicQuantizeLinear Multinomial QuantizeLinear RandomNormal
        RandomNormalLike RandomUniform RandomUniformLike""",
    ),
    ("ai.onnx", (TRIPLE,), "OneHot"),
    ("com.microsoft", (INPUT_0,), "QLinearAdd QLinearConv QLinearMul"),
    ("com.microsoft", (INPUT_0, INPUT_1, OUTPUT_0), "GatherPacked"),
]
REDUCIBLE_SLOTS = {
    (domain, operator): slots for domain, slots, names in _GROUPS for operator in names.split()
}
"""The slots that type reduction applies to, by operator. Types on other operators are ignored."""

_INTEGERS = ("int32_t", "int64_t")
_ALWAYS_KEPT = {
    **dict.fromkeys(_SHAPE_ARITHMETIC.split(), _INTEGERS),
    "DequantizeLinear": ("int8_t", "uint8_t", "int32_t"),
}
# Types that a multi-type kernel declares as required in its C++, unknown to the build scripts.
_REQUIRED_BY_KERNEL: dict[tuple[str, Slot], tuple[str, ...]] = {
    **{(name, INPUT_0): _INTEGERS for name in ("Max", "Min", "Pad", "Range", "Slice", "Split")},
    **{(name, INPUT_1): _INTEGERS for name in ("Gather", "Slice")},
    **{("Cast", slot): ("bool", *_INTEGERS) for slot in (INPUT_0, OUTPUT_0)},
    ("ConstantOfShape", OUTPUT_0): ("int64_t",),
    # It copies by element size, so its required integer types also cover these.
    ("Concat", INPUT_0): ("float", "double", "uint32_t", "uint64_t"),
}
_INPUT_CONTROLLED = """Cast Concat EyeLike IsInf Mod Pad Pow Range ReverseSequence Scatter
    ScatterElements ScatterND Shrink Sign Slice Split Transpose Unique"""
_OUTPUT_CONTROLLED = """Cast ConstantOfShape EyeLike Multinomial RandomNormal RandomNormalLike
    RandomUniform RandomUniformLike"""
# The slots that an untyped `ai.onnx` kernel reduces in its C++, and the opset where that starts.
_CONTROLLED_SINCE: dict[tuple[str, Slot], int] = {
    **{(operator, INPUT_0): 1 for operator in _INPUT_CONTROLLED.split()},
    **{(operator, OUTPUT_0): 1 for operator in _OUTPUT_CONTROLLED.split()},
    **{(operator, INPUT_0): 8 for operator in ("Max", "MaxPool", "Min")},
    ("Clip", INPUT_0): 11,
    ("Gather", INPUT_1): 1,
    ("Pow", INPUT_1): 12,
    ("Slice", INPUT_1): 1,
}


def is_always_kept(domain: str, operator: str, slot: Slot, type_: str | None) -> bool:
    """Return whether the build scripts keep `type_` in `slot` regardless of the list."""
    return domain == "ai.onnx" and slot == INPUT_0 and type_ in _ALWAYS_KEPT.get(operator, ())


def is_type_always_built(kernel: KernelRequirement, slot: Slot, type_: str | None) -> bool:
    """Return whether the build scripts or the C++ of `kernel` always keep `type_` in `slot`."""
    required = _REQUIRED_BY_KERNEL.get((kernel.operator, slot), ())
    return is_always_kept(kernel.domain, kernel.operator, slot, type_) or (
        kernel.domain == "ai.onnx" and kernel.registered_type == UNTYPED and type_ in required
    )


def iter_reducible_types(kernel: KernelRequirement) -> Iterator[tuple[Slot, str | None]]:
    """Yield each slot that ONNX Runtime's generator records for `kernel`, with its type."""
    return _read_slots(kernel, REDUCIBLE_SLOTS.get((kernel.domain, kernel.operator), ()))


def find_required_types(kernel: KernelRequirement) -> list[tuple[Slot, str | None]]:
    """Return the (slot, type) pairs that a list must allow to keep `kernel`. None is unknown."""
    slots = REDUCIBLE_SLOTS.get((kernel.domain, kernel.operator))
    if kernel.registered_type == UNTYPED:
        controlled_slots = [
            slot
            for slot in (INPUT_0, INPUT_1, OUTPUT_0)
            if kernel.domain == "ai.onnx"
            and (since := _CONTROLLED_SINCE.get((kernel.operator, slot))) is not None
            and since <= kernel.first_opset
        ]
        return list(_read_slots(kernel, controlled_slots))
    if slots is None:
        return [(REGISTRATION, kernel.registered_type)]
    if kernel.registered_type in (None, COMBINED_TYPES):
        # GatherPacked's registration leaves out its first input.
        return list(_read_slots(kernel, slots[-2:]))
    return [(slots[0], kernel.registered_type)]


def _read_slots(
    kernel: KernelRequirement, slots: Iterable[Slot]
) -> Iterator[tuple[Slot, str | None]]:
    for slot in slots:
        direction, index = slot
        if slot == TRIPLE:
            # The order is indices, values, depth, which differs from the order of the inputs.
            reordered = (*kernel.inputs[0:3:2], *kernel.inputs[1:2])
            known_types = [type_ for type_ in reordered if type_]
            yield slot, ",".join(known_types) if len(known_types) == 3 else None
            continue
        types = kernel.inputs if direction == "inputs" else kernel.outputs
        if index < len(types) and types[index] != "":
            yield slot, types[index]
