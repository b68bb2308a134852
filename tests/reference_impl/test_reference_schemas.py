from collections.abc import Sequence

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opconform import strategies
from opconform.reference_impl import (
    Argument,
    ParseError,
    Schema,
    SchemaError,
    Tensor,
    Type,
    first_difference,
    infer_schema,
    parse_schema,
)

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.mark.parametrize(
    "text",
    [
        "aten::add.out(Tensor self, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)",
        "f(int[] a=[1, 1], int[3] b=[1, 1], float c=-0.0, complex d=1.0j) -> ()",
        'f(Device a="cpu", str b="é\\015\\"") -> ((int, int))',
        "f(Tensor(a)?[] a, Tensor(a)[][](b) b, Tensor! c, Tensor(a|*) d) -> (int x, ...)",
        "f((Tensor(a!), SymInt) a, Dict(str, t)(b) b, Future(int)? c, ...) -> ...",
        "f(__torch__.torch.classes.ns.Thing a, int[4294967298]? b) -> ()",
    ],
)
def test_canonical_text_round_trips(text):
    assert str(parse_schema(text)) == text


@deterministic
@given(strategies.schemas())
def test_generated_schema_round_trips(schema):
    assert parse_schema(str(schema)) == schema
    assert hash(parse_schema(str(schema))) == hash(schema)


@deterministic
@given(st.text("f(int a=1,[]?!*.->'\"\\ \né²٣", max_size=30) | strategies.malformed_schema_texts())
def test_any_text_gives_a_schema_or_a_parse_error(text):
    try:
        assert isinstance(parse_schema("f(" + text), Schema)
    except ParseError as error:
        assert f"column {error.column}" in str(error)


def test_parse_error_shows_line_and_column():
    with pytest.raises(ParseError) as error_info:
        parse_schema("f(Tensor a,\n  Tensr b) -> ()")
    assert (
        str(error_info.value)
        == "'Tensr' is not a type at line 2, column 3\n    Tensr b) -> ()\n    ^"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("f(" + "(" * 65 + ")" * 65 + " a) -> ()", "nested more than 64"),
        ("f(int" + "[]" * 65 + " a) -> ()", "nested more than 64"),
        ("f(" + "int a, " * 20_000 + ") -> ()", "longer than 100,000"),
        ("f(int[2147483647] a=1) -> ()", "repeats at most"),
        ("f(int a=" + "9" * 5000 + ") -> ()", "too long"),
    ],
    ids=["tuples", "lists", "length", "repeats", "digits"],
)
def test_input_over_a_limit_is_rejected(text, message):
    with pytest.raises(ParseError, match=message):
        parse_schema(text)


def test_numerically_equal_defaults_are_distinct():
    texts = [f"f(Scalar a={value}) -> ()" for value in ("1", "1.0", "True", "0.0", "-0.0")]
    assert len({*map(parse_schema, texts)}) == 5
    assert parse_schema(texts[0]) != parse_schema(texts[2])


def test_schema_is_frozen_and_validated_on_construction():
    with pytest.raises(AttributeError):
        parse_schema("f() -> ()").name = "g"
    with pytest.raises(SchemaError, match="'b' has no default"):
        Schema("f", "", (Argument(Type("int"), "a", 1), Argument(Type("int"), "b")))


def test_inference_covers_containers_defaults_and_string_annotations():
    def kernel(
        out: "Tensor | None", sizes: Sequence[int] = (1, 2), *, by: dict[str, tuple[int, float]]
    ) -> tuple[Tensor, list[int | str]]: ...

    assert str(infer_schema(kernel, "ns::f.out", mutates=["out"])) == (
        "ns::f.out(Tensor(out!)? out, int[] sizes=[1, 2], *, Dict(str, (int, float)) by)"
        " -> (Tensor, Union(int, str)[])"
    )


def unannotated_kernel(a) -> None: ...
def unannotated_result_kernel(a: int): ...
def variadic_kernel(*a: int) -> None: ...
def bytes_kernel(a: bytes) -> None: ...
def int64_overflow_default_kernel(a: int = 2**70) -> None: ...
def infinite_default_kernel(a: float = float("inf")) -> None: ...


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (unannotated_kernel, "'a' has no annotation"),
        (unannotated_result_kernel, "the result has no annotation"),
        (variadic_kernel, "any number of values"),
        (bytes_kernel, "no schema type"),
        (int64_overflow_default_kernel, "cannot be written"),
        (infinite_default_kernel, "cannot be written"),
    ],
)
def test_inference_reports_unsupported_signature(kernel, message):
    with pytest.raises(SchemaError, match=message):
        infer_schema(kernel, "f")


def test_difference_message_names_position_and_types():
    difference = first_difference(
        parse_schema("f(Tensor a, SymInt[2] b) -> ()"), parse_schema("k(Tensor x, float[] y) -> ()")
    )
    assert (
        str(difference)
        == "argument type at position 2: the schema has SymInt[2], the kernel float[]"
    )


def test_unknown_type_is_a_type_variable_only_where_that_is_allowed():
    assert parse_schema("ns::f(int64_t x) -> ()").arguments[0].type.name == "int64_t"
    assert parse_schema("aten::f(t x) -> t", allow_type_variables=False).results[0].type.name == "t"
    with pytest.raises(ParseError, match="'int64_t' is not a type: write int or SymInt") as error:
        parse_schema("ns::f(int64_t x) -> ()", allow_type_variables=False)
    assert error.value.column == 7
