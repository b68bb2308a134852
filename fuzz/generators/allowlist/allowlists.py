"""Allowlists with prefixes, suffixes, empty entries and overload names, and queries on them."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.generators.tensor.layouts import generate_index
from opconform.fuzz.source import Source
from opconform.reference_impl import Build

OPERATORS = ("a::f", "a::f.out", "a::f_", "a::ff", "aa::f", "b::f", "a::f.o", "a::F", "a::f_.out")
_OPERATOR_ENTRIES = (*OPERATORS, "", "a", "f", "a::", "::f", "a::f.", "out", "a; a::f")
_CLASSES = ("ns.C", "ns.CC", "n.C", "ns", "C", "__torch__.ns.C", "a::f")
_FEATURES = ("quantize", "quant", "quantized", "Quantize", "ize", "a::f")
_ALL_ENTRIES = (*_OPERATOR_ENTRIES, " a::f", "a::f ", "a::f,a::ff", "é", "a" * 300)
_SIGNATURES = ("() -> ()", "(Tensor(a!) x) -> Tensor(a!)", '(str s="a::f;b::f") -> ()', "")
_PADDING_ENTRIES = [f"c::g{number}" for number in range(1000)]
KEYS = ("CPU", "CUDA", "Meta", "QuantizedCPU", "BackendSelect", "AutogradCPU")


class AllowlistQuery(Struct, frozen=True, gc=False):
    """Asks whether `item` is in `subject`: a build, or a semicolon-separated list."""

    subject: Build | str
    item: str

    def __str__(self) -> str:
        subject = repr(self.subject) if isinstance(self.subject, str) else self.subject
        return f"{self.item!r} in {subject}"


def _extract_features(query: AllowlistQuery) -> Iterator[str]:
    yield "question"
    if not query.item:
        yield "empty-item"
    if "." in query.item.partition("(")[0]:
        yield "dotted-item"
    if isinstance(query.subject, Build):
        if query.subject.forces_schemas:
            yield "forced"
        if query.subject.tracing:
            yield "tracing"


_CASE_KIND = CaseKind(AllowlistQuery, _extract_features)


def _generate_list(source: Source, entries: Sequence[str], item: str) -> str:
    """Generate a list of `entries`. About half of the lists contain `item`, at any index."""
    selected_entries = [source.choice(entries) for _ in source.repeat(6, 0.65)]
    if source.chance(0.05):
        max_padding_count = source.choice((10, 100, 1000))
        padding_count = min(source.integer(0, 2 * max_padding_count), max_padding_count)
        selected_entries = _PADDING_ENTRIES[:padding_count] + selected_entries
    if source.chance(0.4):
        selected_entries.insert(generate_index(source, len(selected_entries) + 1), item)
    return ";".join(selected_entries)


def _generate_build(source: Source, item: str) -> Build:
    """Generate a build. `item` may be in a list of another category, where it must not match."""
    operators, classes, features = [
        None if source.chance(0.25) else _generate_list(source, entries, item)
        for entries in (_OPERATOR_ENTRIES, _CLASSES, _FEATURES)
    ]
    if source.chance(0.15):
        # Each tracing configuration is slow to compile, so the other options are all on or all off.
        if operators is None:
            return Build(None, None, features, forces_schemas=False, tracing=True)
        return Build(operators, classes or "", features, forces_schemas=True, tracing=True)
    return Build(operators, classes, features, forces_schemas=source.chance(0.2))


def _generate_item_in_list(source: Source) -> AllowlistQuery:
    item = "a::f;a::ff" if source.chance(0.03) else source.choice(_ALL_ENTRIES)
    return AllowlistQuery(_generate_list(source, _ALL_ENTRIES, item), item)


def _generate_schema_in_list(source: Source) -> AllowlistQuery:
    name = source.choice(OPERATORS)
    return AllowlistQuery(
        _generate_list(source, _OPERATOR_ENTRIES, name), name + source.choice(_SIGNATURES)
    )


def _define_build_queries(
    items: Sequence[str], suffixes: Sequence[str] = ("",)
) -> GeneratedCases[AllowlistQuery]:
    """Return cases that query a build for one of `items`, followed by one of `suffixes`."""

    def generate_query(source: Source) -> AllowlistQuery:
        item = source.choice(items)
        return AllowlistQuery(_generate_build(source, item), item + source.choice(suffixes))

    return GeneratedCases(_CASE_KIND, generate_query)


def _generate_overload_query(source: Source) -> AllowlistQuery:
    """Generate a query for an overload of an operator that the build lists by its base name."""
    name = source.choice(("a::f", "a::f_", "b::f"))
    other_entries = [source.choice(_OPERATOR_ENTRIES) for _ in source.repeat(3, 0.4)]
    build = Build(";".join(source.shuffled([name, *other_entries])))
    overload = source.choice(("out", "o"))
    return AllowlistQuery(build, f"{name}.{overload}")


ITEMS_IN_LISTS = GeneratedCases(_CASE_KIND, _generate_item_in_list)
SCHEMAS_IN_LISTS = GeneratedCases(_CASE_KIND, _generate_schema_in_list)
OPERATORS_IN_BUILDS = _define_build_queries(OPERATORS)
SCHEMAS_IN_BUILDS = _define_build_queries(OPERATORS, _SIGNATURES)
CLASSES_IN_BUILDS = _define_build_queries(_CLASSES)
FEATURES_IN_BUILDS = _define_build_queries(_FEATURES)
KEYS_IN_BUILDS = _define_build_queries(KEYS)
OVERLOADS_OF_LISTED_OPERATORS = GeneratedCases(_CASE_KIND, _generate_overload_query)
