"""The type string under which ONNX Runtime registers a CPU kernel.

A reduced build filters registrations by that string, which the runtime's kernel tables omit.
Kernels of one operator and opset need distinct strings, so their type constraints imply them.
For a kernel without such siblings, the tables below record the registration in the source.
"""

from collections.abc import Sequence

from opconform.adapters.models.onnx.tables import KernelRegistration, OnnxSchema
from opconform.adapters.models.onnx.value_types import ValueTypes, get_cpp_name
from opconform.reference_impl.oplists.model import COMBINED_TYPES, UNTYPED

# The first input of these has one type, which the registration does not name.
_UNTYPED_OPERATORS = {
    "ai.onnx": """Acos Acosh Affine And Asin Asinh Atan Atanh AveragePool Celu Clip Col2Im
        ConstantOfShape Conv ConvTranspose Cosh Crop Det Elu GlobalAveragePool GlobalLpPool
        GlobalMaxPool HardSigmoid Hardmax If ImageScaler InstanceNormalization LRN LeakyRelu Loop
        LpPool MaxPool MaxRoiPool MaxUnpool MeanVarianceNormalization Multinomial Not Or PRelu
        ParametricSoftplus RNN RegexFullMatch Scale ScaledTanh Scan Selu Sinh Softplus Softsign
        StringConcat StringSplit Tan ThresholdedRelu Xor""",
    "ai.onnx.ml": "Binarizer LinearRegressor SVMRegressor",
    "com.microsoft": """BiasGelu BifurcationDetector DynamicTimeWarping FastGelu Gelu MatMulBnb4
        MatMulFpQ4 MatMulInteger16 NGramRepeatBlock Pad QuickGelu TransposeMatMul Unique
        WordConvEmbedding""",
}
_UNTYPED = {(domain, op) for domain, ops in _UNTYPED_OPERATORS.items() for op in ops.split()}
_FLOAT_OPERATORS = """BeamSearch EmbedLayerNormalization ExpandDims GreedySearch QAttention
    QEmbedLayerNormalization Sampling WhisperBeamSearch"""
# The registration of these names a type other than that of the first input.
_FIXED_STRINGS = {
    ("ai.onnx", "DynamicQuantizeLinear"): "uint8_t",
    **{("com.microsoft", operator): "float" for operator in _FLOAT_OPERATORS.split()},
}


def find_type_string(schema: OnnxSchema, inputs: ValueTypes, outputs: ValueTypes) -> str | None:
    """Return the type string of the kernel for `inputs` and `outputs`, or None if ambiguous."""
    candidates = schema.match_registrations(inputs, outputs) or schema.registrations
    type_strings = {get_type_string(schema, kernel) for kernel in candidates} or {UNTYPED}
    return type_strings.pop() if len(type_strings) == 1 else None


def get_type_string(schema: OnnxSchema, kernel: KernelRegistration) -> str:
    key = schema.domain, schema.operator
    siblings = [other for other in schema.registrations if other.first == kernel.first]
    first_types = kernel.constraints.get(schema.inputs[0].variable, ()) if schema.inputs else ()
    if key in _UNTYPED:
        # On ARM, some of these have a typed sibling for float16.
        is_float16_sibling = len(siblings) > 1 and list(first_types) == ["tensor(float16)"]
        return "MLFloat16" if is_float16_sibling else UNTYPED
    if len(siblings) > 1:
        return _distinguish_kernel(schema, kernel, siblings)
    if key in _FIXED_STRINGS:
        return _FIXED_STRINGS[key]
    return _get_type_name(first_types[0]) if len(first_types) == 1 else UNTYPED


def _distinguish_kernel(
    schema: OnnxSchema, kernel: KernelRegistration, siblings: Sequence[KernelRegistration]
) -> str:
    """Return the type of the first parameter in which `kernel` and all `siblings` differ.

    A kernel for several types, such as MatMul for int32 and uint32, is named after the first.
    """
    for parameter in (*schema.inputs, *schema.outputs):
        constraints = [sibling.constraints.get(parameter.variable) for sibling in siblings]
        if len({types[0] for types in constraints if types}) == len(siblings):
            return _get_type_name(kernel.constraints[parameter.variable][0])
    return COMBINED_TYPES


def _get_type_name(value_type: str) -> str:
    """Return the C++ name of a tensor type, or `COMBINED_TYPES` for another, such as a map."""
    name = get_cpp_name(value_type) if value_type.startswith("tensor") else None
    return name or COMBINED_TYPES
