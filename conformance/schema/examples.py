"""Fixed schemas with their expected fields, and fixed pairs of signatures to compare."""

from msgspec import Struct

from opconform.conformance.schema.contract import Field, Fields
from opconform.fuzz.cases import CaseKind
from opconform.fuzz.generators.schema.features import extract_schema_features
from opconform.fuzz.generators.schema.signatures import SignaturePair


class ParseExample(Struct, frozen=True):
    text: str
    fields: Fields

    def __str__(self) -> str:
        return self.text


PARSE_EXAMPLE_KIND = CaseKind(ParseExample, lambda case: extract_schema_features(case.text))


def _build_argument_example(text: str, field: Field) -> ParseExample:
    return ParseExample(f"f({text}) -> ()", Fields("f", arguments=(field,)))


def _build_result_example(text: str, *fields: Field) -> ParseExample:
    return ParseExample(f"f() -> {text}", Fields("f", results=fields))


_ALIAS_A = ("a",)
_ALIAS_A_B = ("a", "b")
_DTYPE_CODES = {
    "uint8": 0, "int8": 1, "int16": 2, "short": 2, "int32": 3, "int": 3, "int64": 4, "half": 5,
    "float32": 6, "float64": 7, "double": 7, "complex32": 8, "chalf": 8, "complex64": 9,
    "cfloat": 9, "complex": 9, "complex128": 10, "cdouble": 10, "bool": 11, "qint8": 12,
    "quint8": 13, "qint32": 14,
}  # fmt: skip
_RARE_TYPES = ("Quantizer", "Capsule", "NoneType", "AnyClassType", "AnyEnumType")
_SYNONYMS = {"None": "NoneType", "DeviceIndex": "int", "ConstQuantizerPtr": "int"}
_RARE_DICTS = [f"Dict({key}, int)" for key in ("complex", "Device", "Any")]
PARSE_EXAMPLES = (
    ParseExample("f() -> ()", Fields("f")),
    ParseExample("ns::add_.out() -> ()", Fields("ns::add_", "out")),
    _build_argument_example("Tensor self", Field("Tensor", "self")),
    _build_argument_example("SymInt?[]? n", Field("SymInt?[]?", "n")),
    _build_argument_example("int[2]? n", Field("int[]?", "n", size=2)),
    _build_argument_example("(int, str) pair", Field("(int, str)", "pair")),
    _build_argument_example("Dict(str, Tensor[]) d", Field("Dict(str, Tensor[])", "d")),
    _build_argument_example("Union(str, int) u", Field("Union(int, str)", "u")),
    _build_argument_example(
        "Tensor(a) x", Field("Tensor", "x", alias_before=_ALIAS_A, alias_after=_ALIAS_A)
    ),
    _build_argument_example(
        "Tensor(a -> *) x", Field("Tensor", "x", alias_before=_ALIAS_A, alias_after=("*",))
    ),
    _build_argument_example(
        "Tensor(a! -> b|a)? x",
        Field("Tensor?", "x", alias_before=_ALIAS_A, alias_after=_ALIAS_A_B, written=True),
    ),
    _build_argument_example("Tensor(a!)[] xs", Field("Tensor[]", "xs", written=True)),
    _build_argument_example("Tensor! x", Field("Tensor", "x", written=True)),
    _build_argument_example(
        "*, bool keep=False", Field("bool", "keep", default="False", keyword_only=True)
    ),
    _build_argument_example(
        "int n=-9223372036854775808", Field("int", "n", default="-9223372036854775808")
    ),
    _build_argument_example("float eps=1e-05", Field("float", "eps", default="1e-05")),
    _build_argument_example("float p=2", Field("float", "p", default="2.0")),
    _build_argument_example("Scalar alpha=1", Field("Scalar", "alpha", default="1")),
    _build_argument_example(
        "int[3] stride=1", Field("int[]", "stride", size=3, default="[1, 1, 1]")
    ),
    _build_argument_example(
        "int[1] dim=[-2, -1]", Field("int[]", "dim", size=1, default="[-2, -1]")
    ),
    _build_argument_example(r'str s="a, \"b\"\n"', Field("str", "s", default=r"""'a, "b"\n'""")),
    _build_argument_example("ScalarType? dtype=long", Field("ScalarType?", "dtype", default="4")),
    *(
        _build_argument_example(
            f"ScalarType dtype={name}", Field("ScalarType", "dtype", default=str(code))
        )
        for name, code in _DTYPE_CODES.items()
    ),
    *(
        _build_argument_example(f"{type_} x", Field(type_, "x"))
        for type_ in (*_RARE_TYPES, *_RARE_DICTS)
    ),
    *(
        _build_argument_example(f"{synonym} x", Field(type_, "x"))
        for synonym, type_ in _SYNONYMS.items()
    ),
    _build_argument_example(
        "float[] scales=[1, 2]", Field("float[]", "scales", default="[1.0, 2.0]")
    ),
    _build_argument_example(
        "float[2] scales=1", Field("float[]", "scales", size=2, default="[1.0, 1.0]")
    ),
    ParseExample(
        "f(int a=1, int[] b) -> ()",
        Fields("f", arguments=(Field("int", "a", default="1"), Field("int[]", "b"))),
    ),
    _build_argument_example("Tensor? bias=None", Field("Tensor?", "bias", default="None")),
    _build_result_example("Tensor", Field("Tensor")),
    _build_result_example(
        "(Tensor values, int[] at)", Field("Tensor", "values"), Field("int[]", "at")
    ),
    _build_result_example("((Tensor, int))", Field("(Tensor, int)")),
    ParseExample(
        "f(str s, ...) -> ...",
        Fields("f", "", (Field("str", "s"),), variadic_arguments=True, variadic_results=True),
    ),
)


def _build_match_example(declared: str, kernel: str, has_difference: bool) -> SignaturePair:
    """Build a pair of one-argument schemas with the argument types `declared` and `kernel`."""
    texts = f"ns::f({declared} a) -> ()", f"f({kernel} b) -> ()"
    return SignaturePair(*texts, (("argument type", 1),) if has_difference else ())


MATCH_EXAMPLES = (
    _build_match_example("Union(int, str)", "Union(str, int)", False),
    _build_match_example("Union(int, str)[]", "Union(str, int)[]", False),
    _build_match_example("Union(int, str)", "Union(int, Tensor)", True),
    _build_match_example("(int, str)", "(str, int)", True),
)
