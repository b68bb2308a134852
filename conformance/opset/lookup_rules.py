"""The `opset.*` rules about which schema an operator resolves to at an opset."""

from typing import Any

from opconform.conformance.call_checks import (
    ANSWERED,
    REFUSED,
    YES,
    EqualResultsCheck,
    MethodCallCheck,
    call_method,
)
from opconform.conformance.opset import examples
from opconform.conformance.opset.examples import LookupExample
from opconform.conformance.opset.oracle import ReferenceOpsets, get_oracle
from opconform.conformance.opset.schema_table import has_newest_opsets
from opconform.fuzz.cases import CaseKind, FixedCases
from opconform.fuzz.generators.opset import opset_imports, opsets
from opconform.fuzz.generators.opset.opset_imports import SingleNodeModel
from opconform.fuzz.generators.opset.opsets import (
    InitialRegistration,
    Layering,
    Opset,
    Request,
    SchemaRegistrations,
)
from opconform.fuzz.rule import UnexercisedError, define_rule
from opconform.reference_impl.opset.imports import MAX_OPSET, canonicalize_domain
from opconform.reports.model import MISSING_METHOD_PREFIX

_TEST = "ONNX Runtime: test/ir/schema_registry_manager_test.cc"
_REGISTRY = "ONNX Runtime: include/onnxruntime/core/graph/schema_registry.h"
_VERSIONING = "ONNX: docs/Versioning.md"
_IMPORTS = "ONNX: opset_import in onnx.proto, and docs/IR.md"
_FOUND_OR_NOT = (ANSWERED, "nothing")


@define_rule(
    "opset.built-in-examples",
    "example",
    cases=examples.BUILT_IN_EXAMPLES,
    needs=("find_schema",),
    rests_on=_TEST,
)
def check_built_in_examples(example: LookupExample, target: Any) -> MethodCallCheck:
    """Gemm and ArrayFeatureExtractor are built in, and an unknown domain has nothing."""
    return example.build_check("find_schema", target)


@define_rule(
    "opset.device-copy-examples",
    "example",
    cases=examples.DEVICE_COPY_EXAMPLES,
    needs=("find_schema", "copies_between_devices"),
    rests_on=_TEST,
)
def check_device_copy_examples(example: LookupExample, target: Any) -> MethodCallCheck:
    """MemcpyToHost is built in, up to the newest opset."""
    return example.build_check("find_schema", target)


@define_rule(
    "opset.registry-examples",
    "example",
    cases=examples.REGISTRY_EXAMPLES,
    needs=("find_in_registry",),
    rests_on=_TEST,
)
def check_registry_examples(example: LookupExample, target: Any) -> MethodCallCheck:
    """A registry takes one opset for each domain, and answers up to its top."""
    return example.build_check("find_in_registry", target)


@define_rule(
    "opset.layering-examples",
    "example",
    cases=examples.LAYERED_EXAMPLES,
    needs=("find_layered",),
    rests_on=_TEST,
)
def check_layering_examples(example: LookupExample, target: Any) -> MethodCallCheck:
    """A delta inherits from below, a gap stops that, and a later registry may add to version 1."""
    return example.build_check("find_layered", target)


def _list_built_in_requests(target: Any) -> list[Request]:
    """Return a request for each built-in operator at each opset from 0 to one above the newest.

    Without `newest_opsets`, the requests end at each domain's highest since-version.
    """
    table = get_oracle(target).schema_table
    operators = sorted({(schema.domain, schema.name) for schema in table})
    last_opsets = table.newest
    if has_newest_opsets(target):
        last_opsets = {domain: newest + 1 for domain, newest in target.newest_opsets().items()}
    return [
        Request(domain, name, opset)
        for domain, name in operators
        for opset in range(last_opsets[domain] + 1)
    ]


@define_rule(
    "opset.built-ins-resolve-alike",
    "agreement",
    cases=FixedCases(
        CaseKind(Request, lambda request: (f"{request.domain}::{request.name}",)),
        lambda: _list_built_in_requests(ReferenceOpsets()),
        load_target_cases=_list_built_in_requests,
    ),
    needs=("list_schemas", "find_schema"),
    rests_on=_VERSIONING,
    reaches=_FOUND_OR_NOT,
)
def check_built_ins_differential(request: Request, target: Any) -> MethodCallCheck:
    """At every opset, each of the runtime's own operators resolves as it does in the reference,
    once that is loaded with the runtime's schemas."""
    schema = get_oracle(target).schema_table.find(*request)
    if schema is None:
        return MethodCallCheck("find_schema", request, (None,))
    allowed = (schema.since, "deprecated") if schema.deprecated else (schema.since,)
    return MethodCallCheck("find_schema", request, allowed)


def _find_expected_version(case: SchemaRegistrations) -> int | None:
    """Return the requested operator's newest since-version at or below the requested opset."""
    domain, name, opset = case.request
    versions = [
        schema.since
        for schema in case.schemas
        if schema.domain == domain and schema.name == name and schema.since <= opset
    ]
    return max(versions, default=None)


@define_rule(
    "opset.newest-not-above-request",
    "law",
    cases=opsets.VERSIONS,
    needs=("find_registered",),
    rests_on=_VERSIONING,
    reaches=_FOUND_OR_NOT,
)
def check_newest_not_above_request(case: SchemaRegistrations, target: Any) -> MethodCallCheck:
    """In any order of registration, the answer is the newest schema that is not above the opset."""
    return MethodCallCheck(
        "find_registered", (case.schemas, case.request), (_find_expected_version(case),)
    )


@define_rule(
    "opset.domains-do-not-leak",
    "law",
    cases=opsets.SIMILAR_DOMAINS,
    needs=("find_registered",),
    rests_on=_VERSIONING,
    reaches=_FOUND_OR_NOT,
)
def check_domains_do_not_leak(case: SchemaRegistrations, target: Any) -> MethodCallCheck:
    """Schemas in other domains, however similar their names, do not change a domain's lookups."""
    return MethodCallCheck(
        "find_registered", (case.schemas, case.request), (_find_expected_version(case),)
    )


@define_rule(
    "opset.repeated-schema-is-refused",
    "law",
    cases=opsets.DUPLICATE_SCHEMAS,
    needs=("find_registered",),
    rests_on="ONNX: OpSchemaRegistry in onnx/defs/schema.h",
    reaches=(ANSWERED, "refused"),
)
def check_repeated_schema_is_rejected(case: SchemaRegistrations, target: Any) -> MethodCallCheck:
    """A second schema of one domain, name and version is rejected. No other is."""
    expected = (
        REFUSED if len(set(case.schemas)) < len(case.schemas) else _find_expected_version(case)
    )
    return MethodCallCheck("find_registered", (case.schemas, case.request), (expected,))


@define_rule(
    "opset.built-in-is-not-replaced",
    "law",
    cases=opsets.INITIAL_REGISTRATIONS,
    needs=("register_first",),
    rests_on="ONNX: OpSchemaRegistry in onnx/defs/schema.h",
    reaches=(YES, "refused"),
    default_case_count=100,  # each case starts a process and builds the runtime's schema table
)
def check_built_in_is_not_replaced(case: InitialRegistration, target: Any) -> MethodCallCheck:
    """A schema that repeats a built-in one is rejected, whether or not a lookup came first."""
    return MethodCallCheck(
        "register_first", (case.schema, case.lookup_first), (REFUSED if case.is_built_in else True,)
    )


def _build_differential_check(
    method: str, arguments: tuple[Any, ...], target: Any
) -> MethodCallCheck:
    return MethodCallCheck(method, arguments, (call_method(get_oracle(target), method, arguments),))


@define_rule(
    "opset.registry-agrees",
    "agreement",
    cases=opsets.REGISTRIES,
    needs=("find_in_registry",),
    rests_on=_REGISTRY,
)
def check_registry_differential(case: Layering, target: Any) -> MethodCallCheck:
    """A registry rejects a second opset for a domain and a schema past its top, and finds the
    newest schema up to its top."""
    return _build_differential_check("find_in_registry", (case.layers[0], case.request), target)


@define_rule(
    "opset.deltas-inherit-until-a-gap",
    "law",
    cases=opsets.DELTAS,
    needs=("find_layered",),
    rests_on=_REGISTRY,
    reaches=_FOUND_OR_NOT,
)
def check_deltas_inherit_until_a_gap(case: Layering, target: Any) -> MethodCallCheck:
    """Registries whose spans follow one another answer as one, in any order. Nothing is inherited
    across a gap, or past the top."""
    _, name, opset = case.request
    # Each layer has one span of opsets. Follow them downwards for as long as they are contiguous.
    spans = [(span.top, span, index) for index, (span,) in enumerate(case.layers)]
    expected = None
    current_opset = opset
    for top, span, registry_index in sorted(spans, reverse=True):
        if span.baseline < current_opset <= top:
            versions = [
                since for operator, since in span.schemas if operator == name and since <= opset
            ]
            if versions:
                expected = registry_index, max(versions)
                break
            current_opset = span.baseline
    return MethodCallCheck("find_layered", (case.layers, case.request), (expected,))


@define_rule(
    "opset.layered-domains-do-not-leak",
    "law",
    cases=opsets.LAYERED_SIMILAR_DOMAINS,
    needs=("find_layered",),
    rests_on=_REGISTRY,
    reaches=_FOUND_OR_NOT,
)
def check_layered_domains_do_not_leak(case: Layering, target: Any) -> EqualResultsCheck:
    """An opset of another domain neither answers for this one nor bridges its gaps."""
    domain = case.request.domain
    filtered_layers = tuple(
        [tuple([opset for opset in layer if opset.domain == domain]) for layer in case.layers]
    )
    return EqualResultsCheck(
        "find_layered", (filtered_layers, case.request), (case.layers, case.request)
    )


@define_rule(
    "opset.layering-agrees",
    "agreement",
    cases=opsets.OVERLAPS,
    needs=("find_layered",),
    rests_on=_REGISTRY,
    reaches=_FOUND_OR_NOT,
)
def check_layering_differential(case: Layering, target: Any) -> MethodCallCheck:
    """Registries with overlaps, gaps and schemas from below their baselines resolve as they do in
    the reference."""
    return _build_differential_check("find_layered", (case.layers, case.request), target)


@define_rule(
    "opset.deltas-extend-built-ins",
    "agreement",
    cases=opsets.OVER_BUILT_INS,
    needs=("list_schemas", "newest_opsets", "find_layered"),
    rests_on=_REGISTRY,
    reaches=_FOUND_OR_NOT,
    default_case_count=2000,
)
def check_deltas_extend_built_ins(case: Layering, target: Any) -> MethodCallCheck:
    """A registry that reaches down to the built-in opsets inherits from them, and one that starts
    above them does not. Here opsets count from the newest that is built in."""
    shift = get_oracle(target).schema_table.newest.get("", 21)
    span = case.layers[0][0]
    domain, name, opset = case.request
    schemas = tuple([(operator, since + shift) for operator, since in span.schemas])
    layers = ((Opset(domain, span.baseline + shift, span.top + shift, schemas),),)
    return _build_differential_check(
        "find_layered", (layers, Request(domain, name, opset + shift)), target
    )


def _may_be_rejected(model: SingleNodeModel, newest_opsets: dict[str, int]) -> bool:
    """Return whether `model` has a duplicate or unknown import, which a runtime may reject."""
    domains = [canonicalize_domain(domain) for domain, _ in model.imports]
    has_duplicate = len(set(domains)) < len(domains)
    is_known = [
        1 <= opset <= newest_opsets.get(domain, 0)
        for domain, (_, opset) in zip(domains, model.imports, strict=True)
    ]
    return has_duplicate or (len(domains) > 1 and not all(is_known))


def _imports_unlisted_opset(model: SingleNodeModel, highest_versions: dict[str, int]) -> bool:
    """Return whether `model` imports a 32-bit opset above every since-version of its domain."""
    return any(
        highest_versions.get(canonicalize_domain(domain), MAX_OPSET) < opset <= MAX_OPSET
        for domain, opset in model.imports
    )


@define_rule(
    "opset.imports-agree",
    "agreement",
    cases=opset_imports.MODELS,
    needs=("list_schemas", "bind_node"),
    rests_on=_IMPORTS,
    reaches=(ANSWERED, "refused"),
)
def check_imports_differential(model: SingleNodeModel, target: Any) -> MethodCallCheck:
    """A node is bound by the highest import of its domain, of which `ai.onnx` is the default one's
    other name. An opset that is out of range is rejected."""
    oracle = get_oracle(target)
    if not has_newest_opsets(target) and _imports_unlisted_opset(model, oracle.schema_table.newest):
        raise UnexercisedError(f"{MISSING_METHOD_PREFIX} newest_opsets")
    arguments = (model.imports, model.domain, model.name)
    expected = call_method(oracle, "bind_node", arguments)
    may_reject = expected is not REFUSED and _may_be_rejected(model, oracle.schema_table.newest)
    return MethodCallCheck(
        "bind_node", arguments, (expected, REFUSED) if may_reject else (expected,)
    )


@define_rule(
    "opset.import-order-does-not-matter",
    "law",
    cases=opset_imports.MODELS_WITH_MULTIPLE_IMPORTS,
    needs=("bind_node",),
    rests_on=_IMPORTS,
    reaches=(ANSWERED,),
    exercised_by=ANSWERED,
)
def check_import_order_does_not_matter(model: SingleNodeModel, target: Any) -> EqualResultsCheck:
    """A node gets the same schema when the model's imports are reversed."""
    node = model.domain, model.name
    return EqualResultsCheck("bind_node", (model.imports, *node), (model.imports[::-1], *node))
