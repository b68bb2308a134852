"""The `allowlist.*` rules."""

from typing import Any

from opconform.conformance.allowlist import examples
from opconform.conformance.allowlist.contract import AllowlistDialect
from opconform.conformance.allowlist.examples import ListFileExample
from opconform.conformance.allowlist.oracle import ReferenceAllowlists
from opconform.conformance.call_checks import ANSWERED, NO, YES, MethodCallCheck, call_method
from opconform.fuzz.cases import CaseKind, FixedCases, GeneratedCases
from opconform.fuzz.generators.allowlist import allowlists, list_files
from opconform.fuzz.generators.allowlist.allowlists import OPERATORS, AllowlistQuery
from opconform.fuzz.generators.allowlist.list_files import ConfigQuery, SelectionQuery
from opconform.fuzz.rule import Rule, define_rule
from opconform.reference_impl import Build

_HEADER = "PyTorch: aten/src/ATen/core/op_registration/op_allowlist.h"
_CONFIG_PARSER = "ONNX Runtime: tools/python/util/reduced_build_config_parser.py"
_SELECTOR = "PyTorch: torchgen/selective_build/selector.py and operator.py"
_ORACLE = ReferenceAllowlists()


def _get_dialect(target: Any) -> AllowlistDialect:
    return getattr(target, "allowlist_dialect", None) or _ORACLE.allowlist_dialect


def _is_listed_without_overload(query: AllowlistQuery) -> bool:
    """Return whether the build lists the queried operator's base name, but not its overload.

    `allowlist.name-admits-overloads` tests this situation, so other rules allow either result.
    """
    build = query.subject
    name = query.item.partition("(")[0]
    entries = (build.operators or "").split(";") if isinstance(build, Build) else []
    return name not in entries and name.partition(".")[0] in entries


def _define_differential_rule(
    method: str,
    cases: GeneratedCases[AllowlistQuery],
    statement: str,
    reaches: tuple[str, ...] = (YES, NO),
) -> Rule[AllowlistQuery]:
    """Define the rule that `method` returns the same result as in the reference."""

    def build_check(query: AllowlistQuery, target: Any) -> MethodCallCheck:
        arguments = query.subject, query.item
        expected = call_method(_ORACLE, method, arguments)
        is_forced = method == "keeps_schema" and getattr(query.subject, "forces_schemas", False)
        uses_operator_list = method in ("keeps_operator", "keeps_schema") and not is_forced
        if uses_operator_list and _is_listed_without_overload(query):
            return MethodCallCheck(method, arguments, (expected, False))
        return MethodCallCheck(method, arguments, (expected,))

    return Rule(
        id=f"allowlist.{method.replace('_', '-')}",
        kind="agreement",
        statement=statement,
        rests_on=_HEADER,
        cases=cases,
        build_check=build_check,
        needs=(method,),
        reaches=reaches,
        exercised_by=None,
        default_case_count=5000,
    )


CONTAINS_RULE = _define_differential_rule(
    "contains",
    allowlists.ITEMS_IN_LISTS,
    "A list holds exactly the texts between its semicolons: no prefix, no suffix, nothing trimmed.",
)
CONTAINS_SCHEMA_RULE = _define_differential_rule(
    "contains_schema",
    allowlists.SCHEMAS_IN_LISTS,
    "A list holds a schema if it holds all that comes before the schema's first bracket.",
)
KEEPS_OPERATOR_RULE = _define_differential_rule(
    "keeps_operator",
    allowlists.OPERATORS_IN_BUILDS,
    "An operator is kept if there is no operator list, or it is on that one.",
)
KEEPS_SCHEMA_RULE = _define_differential_rule(
    "keeps_schema",
    allowlists.SCHEMAS_IN_BUILDS,
    "A schema is kept if its operator is, or if the build forces all schemas.",
)
KEEPS_CLASS_RULE = _define_differential_rule(
    "keeps_class",
    allowlists.CLASSES_IN_BUILDS,
    "A custom class is kept if there is no class list, or it is on that one.",
)
KEEPS_KEY_RULE = _define_differential_rule(
    "keeps_key", allowlists.KEYS_IN_BUILDS, "Every build keeps every dispatch key.", (YES,)
)
HAS_FEATURE_RULE = _define_differential_rule(
    "has_feature",
    allowlists.FEATURES_IN_BUILDS,
    "A feature is available if the build traces, or has no feature list, or it is on that one.",
)
REQUIRE_FEATURE_RULE = _define_differential_rule(
    "require_feature",
    allowlists.FEATURES_IN_BUILDS,
    "Requiring a feature is rejected if it is not available. Only a tracing build records it.",
    (ANSWERED, "refused"),
)


@define_rule(
    "allowlist.name-admits-overloads",
    "law",
    cases=allowlists.OVERLOADS_OF_LISTED_OPERATORS,
    needs=("keeps_operator",),
    rests_on=f"{_HEADER}, in its opening comment",
    default_case_count=2000,
)
def check_name_admits_overloads(query: AllowlistQuery, target: Any) -> MethodCallCheck:
    """An operator that is listed without an overload is kept with all its overloads, unless the
    dialect requires each overload to be listed."""
    is_kept = _get_dialect(target).name_includes_overloads or not _is_listed_without_overload(query)
    return MethodCallCheck("keeps_operator", (query.subject, query.item), (is_kept,))


_COMPILED_LIST_CASES = (
    AllowlistQuery("aten::add;aten::sub", "aten::add"),
    AllowlistQuery("aten::add;aten::sub", "aten::sub"),
    AllowlistQuery("aten::add;aten::sub", "aten::mul"),
    AllowlistQuery("aten::add.out;ns::linux", "aten::add.out"),
    AllowlistQuery("aten::add.out;ns::linux", "ns::linux"),
)


@define_rule(
    "allowlist.list-survives-the-build",
    "example",
    cases=FixedCases(CaseKind(AllowlistQuery, lambda _: ()), lambda: _COMPILED_LIST_CASES),
    needs=("keeps_when_compiled",),
    rests_on=_HEADER,
    reaches=(YES, NO),
)
def check_list_survives_the_build(query: AllowlistQuery, target: Any) -> MethodCallCheck:
    """A list that is given to the compiler arrives as it was written."""
    is_listed = query.item in str(query.subject).split(";")
    return MethodCallCheck("keeps_when_compiled", (query.subject, query.item), (is_listed,))


@define_rule(
    "allowlist.only-listed-can-be-called",
    "law",
    cases=allowlists.OPERATORS_IN_BUILDS,
    needs=("call_in_build",),
    rests_on="PyTorch: Note [Selective build] in torch/library.h",
    default_case_count=2000,
)
def check_only_listed_can_be_called(query: AllowlistQuery, target: Any) -> MethodCallCheck:
    """A listed operator runs its own kernel, as in a full build. Any other is not defined or, if
    schemas are forced, has no kernel."""
    build, name = query.subject, query.item
    assert isinstance(build, Build)
    included_result = ("ran", name)
    excluded_result = ("no kernel" if build.forces_schemas else "not defined", "")
    allowed: tuple[tuple[str, str], ...]
    if build.operators is None or name in build.operators.split(";"):
        allowed = (included_result,)
    elif _is_listed_without_overload(query):
        allowed = (included_result, excluded_result)
    else:
        allowed = (excluded_result,)
    other_operators = [operator for operator in OPERATORS[:3] if operator != name]
    return MethodCallCheck("call_in_build", (build, (*other_operators, name), name), allowed)


@define_rule(
    "allowlist.config-examples",
    "example",
    cases=examples.CONFIG_EXAMPLES,
    needs=("config_keeps",),
    rests_on=_CONFIG_PARSER,
    reaches=(YES, NO, "refused"),
)
def check_config_examples(example: ListFileExample, target: Any) -> MethodCallCheck:
    """Directives, and types for outputs or for OneHot, keep what is written out for them. A
    malformed config is rejected."""
    return example.build_check("config_keeps")


@define_rule(
    "allowlist.config-entry-stays-in-its-opset",
    "law",
    cases=list_files.UNTYPED_CONFIGS,
    needs=("config_keeps",),
    rests_on=_CONFIG_PARSER,
    reaches=(YES, NO),
)
def check_config_entry_stays_in_its_opset(config: ConfigQuery, target: Any) -> MethodCallCheck:
    """An operator is kept at an opset of a domain exactly when one line lists all three."""
    domain, operator, opset, _ = config.kernel
    is_listed = any(
        line.domain == domain and opset in line.opsets and (operator, ()) in line.entries
        for line in config.lines
    )
    return MethodCallCheck("config_keeps", (config.text, config.kernel), (is_listed,))


@define_rule(
    "allowlist.config-entry-removes-nothing",
    "law",
    cases=list_files.TYPED_CONFIGS,
    needs=("config_keeps",),
    rests_on=_CONFIG_PARSER,
    default_case_count=3000,
)
def check_config_entry_removes_nothing(config: ConfigQuery, target: Any) -> MethodCallCheck:
    """A kernel that one line asks for is kept, whatever other lines come before or after it. In
    a dialect whose types do not accumulate, the operator's last type list must include its type."""
    kernel = config.kernel
    type_lists = [
        types
        for line in config.lines
        for operator, types in line.entries
        if types and (line.domain, operator) == (kernel.domain, kernel.operator)
    ]
    is_kept = (
        _get_dialect(target).config_types_accumulate
        or not type_lists
        or kernel.input_type in type_lists[-1]
    )
    return MethodCallCheck("config_keeps", (config.text, kernel), (is_kept,))


@define_rule(
    "allowlist.config-types-restrict",
    "law",
    cases=list_files.SINGLE_LINE_CONFIGS,
    needs=("config_keeps",),
    rests_on=_CONFIG_PARSER,
    reaches=(YES, NO),
    default_case_count=1000,
)
def check_config_types_restrict(config: ConfigQuery, target: Any) -> MethodCallCheck:
    """An operator that is listed with types is kept for those alone, and any other for all."""
    types = dict(config.lines[0].entries)[config.kernel.operator]
    is_kept = not types or config.kernel.input_type in types
    return MethodCallCheck("config_keeps", (config.text, config.kernel), (is_kept,))


@define_rule(
    "allowlist.config-types-agree",
    "agreement",
    cases=list_files.REDUCED_CONFIGS,
    needs=("config_keeps",),
    rests_on="ONNX Runtime: tools/python/util/ort_format_model/operator_type_usage_processors.py",
    reaches=(YES, NO),
    default_case_count=1000,
)
def check_config_types_differential(config: ConfigQuery, target: Any) -> MethodCallCheck:
    """An entry's types, or the globally allowed ones, restrict the first input of each operator
    that they restrict in the reference. The integers of shape arithmetic are always kept."""
    arguments = config.text, config.kernel
    return MethodCallCheck(
        "config_keeps", arguments, (call_method(_ORACLE, "config_keeps", arguments),)
    )


@define_rule(
    "allowlist.selection-examples",
    "example",
    cases=examples.SELECTION_EXAMPLES,
    needs=("selection_keeps",),
    rests_on=_SELECTOR,
    reaches=(YES, NO, "refused"),
)
def check_selection_examples(example: ListFileExample, target: Any) -> MethodCallCheck:
    """A file may have every documented key, and YAML's aliases. One with an unknown key, or a
    value of the wrong type, is rejected."""
    return example.build_check("selection_keeps")


@define_rule(
    "allowlist.selection-is-union-of-entries",
    "law",
    cases=list_files.SELECTIONS,
    needs=("selection_keeps",),
    rests_on=_SELECTOR,
    reaches=(YES, NO),
    default_case_count=2000,
)
def check_selection_is_union_of_entries(selection: SelectionQuery, target: Any) -> MethodCallCheck:
    """An operator is kept exactly when some entry names it, or names it bare with all overloads,
    or the file includes everything. So no entry removes what another keeps."""
    name = selection.name
    base_name = name.partition(".")[0]
    is_kept = selection.include_all_operators or any(
        entry_name == name or (entry_name == base_name and include_all_overloads is not False)
        for entry_name, include_all_overloads in selection.entries
    )
    return MethodCallCheck("selection_keeps", (selection.text, name), (is_kept,))
