"""The `schema.*` rules."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from msgspec import UNSET

from opconform.conformance.schema.checks import (
    EquivalentParseCheck,
    ErrorColumnCheck,
    InferenceCheck,
    NoCrashCheck,
    ParseCheck,
    ParseRejectionCheck,
    PrintedAnnotationsCheck,
    SignatureMatchCheck,
)
from opconform.conformance.schema.contract import Field, Fields, SchemaDialect
from opconform.conformance.schema.examples import (
    MATCH_EXAMPLES,
    PARSE_EXAMPLE_KIND,
    PARSE_EXAMPLES,
    ParseExample,
)
from opconform.conformance.schema.oracle import ReferenceSchemas
from opconform.fuzz.cases import CaseKind, FixedCases, GeneratedCases
from opconform.fuzz.generators.schema import malformed, schemas, signatures
from opconform.fuzz.generators.schema.features import (
    extract_random_text_features,
    extract_reformatting_features,
    extract_schema_features,
)
from opconform.fuzz.generators.schema.malformed import CorruptedSchema, MalformedSchema, RandomText
from opconform.fuzz.generators.schema.schemas import ReformattedSchema, SchemaText
from opconform.fuzz.generators.schema.signatures import PythonKernel, SignaturePair
from opconform.fuzz.rule import Rule, define_rule

_GRAMMAR = "PyTorch: aten/src/ATen/native/README.md, and function_schema_parser.cpp"
_PRINTER = "PyTorch: operator<< in aten/src/ATen/core/function_schema.h"
_MATCHING = "PyTorch: findSchemaDifferences in aten/src/ATen/core/op_registration/infer_schema.h"
_ASPECTS = ("argument count", "return count", "argument type", "return type")

_SCHEMA_TEXT_KIND = CaseKind(SchemaText, lambda case: extract_schema_features(case.text))
_VALID_SCHEMAS = GeneratedCases(_SCHEMA_TEXT_KIND, schemas.generate_valid_schema)
_PAIR_KIND = CaseKind(SignaturePair, signatures.extract_signature_pair_features)
_ORACLE = ReferenceSchemas()


@define_rule(
    "schema.parse-examples",
    "example",
    cases=FixedCases(PARSE_EXAMPLE_KIND, lambda: PARSE_EXAMPLES),
    needs=("parse",),
    rests_on=_GRAMMAR,
)
def check_parse_examples(case: ParseExample, _: Any) -> ParseCheck:
    """Each part of the schema language parses to the fields written out for it."""
    return ParseCheck(case.text, case.fields)


def define_corpus_rule(
    load_cases: Callable[[], Sequence[ParseExample]], get_missing_reason: Callable[[], str | None]
) -> Rule[ParseExample]:
    """Define `schema.pytorch-corpus` over the examples that `load_cases` returns.

    The corpus comes from a runtime, which only an adapter may import, so the caller supplies it.
    `get_missing_reason` returns why it is unavailable, or None.
    """

    @define_rule(
        "schema.pytorch-corpus",
        "example",
        cases=FixedCases(PARSE_EXAMPLE_KIND, load_cases, get_missing_reason),
        needs=("parse",),
        rests_on="PyTorch: torch._C._jit_get_all_schemas()",
    )
    def check_pytorch_corpus(case: ParseExample, _: Any) -> ParseCheck:
        """Every schema that the installed PyTorch has registered parses to the fields it has."""
        return ParseCheck(case.text, case.fields)

    return check_pytorch_corpus


@define_rule(
    "schema.parse-agrees",
    "agreement",
    cases=_VALID_SCHEMAS,
    needs=("parse",),
    rests_on=_GRAMMAR,
    reaches=("accepted",),
    default_case_count=10_000,
)
def check_parse_differential(case: SchemaText, _: Any) -> ParseCheck:
    """A valid schema parses to the fields that the reference reads in it."""
    return ParseCheck(case.text, _ORACLE.parse(case.text))


@define_rule(
    "schema.accepted-means-as-written",
    "agreement",
    cases=GeneratedCases(_SCHEMA_TEXT_KIND, schemas.generate_unspecified_schema),
    needs=("parse",),
    rests_on=_GRAMMAR,
    reaches=("accepted",),
)
def check_accepted_means_as_written(case: SchemaText, _: Any) -> ParseCheck:
    """An unusual literal, size or name may be rejected, but is never read as something else."""
    return ParseCheck(case.text, _ORACLE.parse(case.text), may_reject=True)


@define_rule(
    "schema.print-parses-back",
    "law",
    cases=_VALID_SCHEMAS,
    needs=("parse", "reprint"),
    rests_on=_PRINTER,
    reaches=("accepted",),
    exercised_by="accepted",
    default_case_count=10_000,
)
def check_print_parses_back(case: SchemaText, _: Any) -> EquivalentParseCheck:
    """A schema that is printed and parsed again has the same fields."""
    return EquivalentParseCheck(case.text)


@define_rule(
    "schema.print-keeps-annotations",
    "law",
    cases=_VALID_SCHEMAS,
    needs=("reprint",),
    rests_on=_PRINTER,
    reaches=("annotated", "plain"),
    exercised_by="annotated",
)
def check_print_keeps_annotations(case: SchemaText, _: Any) -> PrintedAnnotationsCheck:
    """Every alias annotation of a schema, at any nesting depth, is in its printed form."""
    return PrintedAnnotationsCheck(case.text)


@define_rule(
    "schema.spelling-does-not-matter",
    "law",
    cases=GeneratedCases(
        CaseKind(ReformattedSchema, extract_reformatting_features),
        schemas.generate_reformatted_schema,
    ),
    needs=("parse",),
    rests_on="PyTorch: torch/csrc/jit/frontend/lexer.h",
    reaches=("accepted",),
    exercised_by="accepted",
)
def check_spelling_does_not_matter(case: ReformattedSchema, _: Any) -> EquivalentParseCheck:
    """Spacing, quoting and the way that a literal is written do not change a schema."""
    return EquivalentParseCheck(case.text, case.reformatted_text)


@define_rule(
    "schema.malformed-is-refused",
    "law",
    cases=GeneratedCases(
        CaseKind(MalformedSchema, lambda case: [case.error_kind]),
        malformed.generate_malformed_schema,
    ),
    needs=("parse",),
    rests_on=_GRAMMAR,
    reaches=("trailing-comma", "default-before-required", "reserved-overload"),
)
def check_malformed_is_rejected(case: MalformedSchema, _: Any) -> ParseRejectionCheck:
    """A schema with one mistake in it is rejected."""
    return ParseRejectionCheck(case.text, case.error_kind)


@define_rule(
    "schema.error-points-at-mistake",
    "law",
    cases=GeneratedCases(
        CaseKind(
            CorruptedSchema, lambda case: ["stray", *extract_schema_features(case.original_text)]
        ),
        malformed.generate_corrupted_schema,
    ),
    needs=("locate_error",),
    rests_on="PyTorch: torch/csrc/jit/frontend/error_report.h",
    reaches=("refused",),
)
def check_error_points_at_mistake(case: CorruptedSchema, _: Any) -> ErrorColumnCheck:
    """The error for a stray character points at its column."""
    return ErrorColumnCheck(case.text, case.column)


@define_rule(
    "schema.rubbish-is-survived",
    "law",
    cases=GeneratedCases(
        CaseKind(RandomText, extract_random_text_features), malformed.generate_random_text
    ),
    needs=("reprint",),
    rests_on=_GRAMMAR,
    reaches=("accepted", "refused"),
)
def check_random_text_does_not_crash(case: RandomText, _: Any) -> NoCrashCheck:
    """Any text at all is accepted or rejected, with no crash and no hang."""
    return NoCrashCheck(case)


@define_rule(
    "schema.inference-follows-annotations",
    "law",
    cases=GeneratedCases(
        CaseKind(PythonKernel, signatures.extract_python_kernel_features),
        signatures.generate_python_kernel,
    ),
    needs=("infer",),
    rests_on="PyTorch: torch.library.infer_schema",
    reaches=("pure", "mutating"),
)
def check_inference_follows_annotations(kernel: PythonKernel, target: Any) -> InferenceCheck:
    """A schema inferred from a Python function has its names, types, defaults and mutations."""
    python_int = getattr(target, "schema_dialect", SchemaDialect()).python_int
    arguments = [
        Field(
            _substitute_int_type(parameter.type, python_int),
            parameter.name,
            default=None if parameter.default is UNSET else repr(parameter.default),
            keyword_only=parameter.keyword_only,
            written=parameter.mutated,
        )
        for parameter in kernel.parameters
    ]
    results = [Field(_substitute_int_type(result, python_int)) for result in kernel.results]
    return InferenceCheck(kernel, Fields("f", "", tuple(arguments), tuple(results)))


@lru_cache(maxsize=256)
def _substitute_int_type(type_: str, python_int: str) -> str:
    """Replace `int` in `type_` with `python_int`, the type that the target infers for it."""
    return type_.replace("int", python_int)


@define_rule(
    "schema.match-examples",
    "example",
    cases=FixedCases(_PAIR_KIND, lambda: MATCH_EXAMPLES),
    needs=("compare",),
    rests_on=_MATCHING,
)
def check_match_examples(case: SignaturePair, _: Any) -> SignatureMatchCheck:
    """The order of a union's members is no difference, and that of a tuple's parts is one."""
    return SignatureMatchCheck(
        case.declared, case.kernel, case.changes[0] if case.changes else None
    )


@define_rule(
    "schema.match-names-the-difference",
    "law",
    cases=GeneratedCases(_PAIR_KIND, signatures.generate_similar_signatures),
    needs=("compare",),
    rests_on=_MATCHING,
    reaches=("match", *_ASPECTS),
)
def check_match_names_the_difference(case: SignaturePair, _: Any) -> SignatureMatchCheck:
    """A signature that differs from a schema in one aspect is reported with that aspect and its
    position. Names, defaults, aliases and list sizes do not count as differences."""
    return SignatureMatchCheck(
        case.declared, case.kernel, case.changes[0] if case.changes else None
    )


@define_rule(
    "schema.match-agrees",
    "agreement",
    cases=GeneratedCases(_PAIR_KIND, signatures.generate_dissimilar_signatures),
    needs=("compare",),
    rests_on=_MATCHING,
    reaches=_ASPECTS,
)
def check_match_differential(case: SignaturePair, _: Any) -> SignatureMatchCheck:
    """Of several differences the first is named: argument count, return count, argument type,
    return type."""
    return SignatureMatchCheck(
        case.declared, case.kernel, _ORACLE.compare(case.declared, case.kernel)
    )
