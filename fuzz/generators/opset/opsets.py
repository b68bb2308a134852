"""Registrations of versioned schemas, and layers of schema registries."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct, field

from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source

NAME = "Foo"
DOMAIN = "test"
_NAMES = expand_weights((NAME, 3), ("Bar", 1), ("Fo", 1), ("foo", 1))
_SIMILAR_DOMAIN_NAMES = ("test.a", "tes", "Test", "")


class Request(NamedTuple):
    domain: str
    name: str
    opset: int

    def __str__(self) -> str:
        return f"look up {self.name} at opset {self.opset} of {self.domain!r}"


class Version(NamedTuple):
    domain: str
    name: str
    since: int

    def __str__(self) -> str:
        return f"register {self.name}-{self.since} in {self.domain!r}"


class SchemaRegistrations(Struct, frozen=True, gc=False):
    """Schemas to register in the runtime's global table, in order, and a lookup."""

    schemas: tuple[Version, ...]
    request: Request

    def __str__(self) -> str:
        return "\n".join(map(str, (*self.schemas, self.request)))


def _extract_registration_features(case: SchemaRegistrations) -> Iterator[str]:
    yield "registrations"
    yield from ("other-domain" for schema in case.schemas if schema.domain != case.request.domain)
    yield from ("other-name" for schema in case.schemas if schema.name != case.request.name)
    if len(set(case.schemas)) < len(case.schemas):
        yield "repeated"


def _generate_versions(source: Source, domains: tuple[str, ...] = (DOMAIN,)) -> SchemaRegistrations:
    """Generate distinct schemas in `domains`, and a request for `NAME`.

    The requested opset is at most the newest version of any schema in `DOMAIN`.
    """
    schemas = [Version(DOMAIN, NAME, source.integer(1, 6))]
    for _ in source.repeat(7, 0.75):
        domain = source.choice(domains)
        name = source.choice(_NAMES)
        schemas.append(Version(domain, name, source.integer(1, 12)))
    newest_version = max([since for domain, _, since in schemas if domain == DOMAIN])
    request = Request(DOMAIN, NAME, newest_version - source.integer(0, newest_version))
    return SchemaRegistrations(tuple(reversed(dict.fromkeys(schemas))), request)


def _generate_similar_domains(source: Source) -> SchemaRegistrations:
    return _generate_versions(source, ("test.a", "tes", "Test", DOMAIN))


_DUPLICATE_SCHEMA_DOMAINS = expand_weights((DOMAIN, 2), ("test.a", 1))


def _generate_duplicate_schema(source: Source) -> SchemaRegistrations:
    """Generate schemas of which, in half of the cases, one is registered twice."""
    case = _generate_versions(source, _DUPLICATE_SCHEMA_DOMAINS)
    if source.chance(0.5):
        duplicate = source.choice(case.schemas)
        return SchemaRegistrations((*case.schemas, duplicate), case.request)
    return case


_REGISTRATIONS_KIND = CaseKind(SchemaRegistrations, _extract_registration_features)
VERSIONS = GeneratedCases(_REGISTRATIONS_KIND, _generate_versions)
SIMILAR_DOMAINS = GeneratedCases(_REGISTRATIONS_KIND, _generate_similar_domains)
DUPLICATE_SCHEMAS = GeneratedCases(_REGISTRATIONS_KIND, _generate_duplicate_schema)


class InitialRegistration(Struct, frozen=True, gc=False):
    """The first registration in a new process, optionally preceded by a lookup."""

    schema: Version
    is_built_in: bool
    lookup_first: bool = field(name="looks_first")

    def __str__(self) -> str:
        prefix = (
            "in a new process, look an operator up, then" if self.lookup_first else "first of all,"
        )
        origin = "built in" if self.is_built_in else "not built in"
        return f"{prefix} {self.schema}, which is {origin}"


# Versions that the ONNX standard defines for these operators, and versions that it skips for all.
_BUILT_IN_VERSIONS = {"Relu": (14, 1, 6, 13), "Gemm": (13, 7, 9, 11), "Softmax": (13, 1, 11)}


_SKIPPED_VERSIONS = (2, 12)


def _generate_initial_registration(source: Source) -> InitialRegistration:
    name = source.choice(tuple(_BUILT_IN_VERSIONS))
    since = source.choice((*_BUILT_IN_VERSIONS[name], *_SKIPPED_VERSIONS))
    domain = DOMAIN if source.chance(0.2) else ""
    is_built_in = domain == "" and since in _BUILT_IN_VERSIONS[name]
    return InitialRegistration(Version(domain, name, since), is_built_in, source.chance(0.5))


def _extract_initial_registration_features(case: InitialRegistration) -> Iterator[str]:
    yield "built-in" if case.is_built_in else "new"
    yield "after-a-lookup" if case.lookup_first else "before-any-lookup"


INITIAL_REGISTRATIONS = GeneratedCases(
    CaseKind(InitialRegistration, _extract_initial_registration_features),
    _generate_initial_registration,
)


class Opset(NamedTuple):
    domain: str
    baseline: int
    top: int
    schemas: tuple[tuple[str, int], ...]
    """The name and since-version of each schema."""

    def __str__(self) -> str:
        schemas = ", ".join(f"{name}-{since}" for name, since in self.schemas) or "nothing"
        return f"{self.domain!r} from {self.baseline} to {self.top} with {schemas}"


Layers = tuple[tuple[Opset, ...], ...]


class Layering(Struct, frozen=True, gc=False):
    """Registries in the order in which they are added, each a tuple of opsets, and a lookup."""

    layers: Layers
    request: Request

    def __str__(self) -> str:
        lines = [
            f"registry {index}: {'; '.join(map(str, opsets))}"
            for index, opsets in enumerate(self.layers)
        ]
        return "\n".join([*lines, str(self.request)])


def _extract_layering_features(case: Layering) -> Iterator[str]:
    yield "layering" if case.request.domain else "over-built-ins"
    if not case.request.domain and case.request.opset > 0:
        yield "above-built-in-opsets"
    opsets = [opset for layer in case.layers for opset in layer]
    ranges = sorted(
        (opset.baseline, opset.top) for opset in opsets if opset.domain == case.request.domain
    )
    if len(ranges) < len(opsets):
        yield "other-domain"
    for (_, previous_top), (baseline, _) in pairwise(ranges):
        if baseline == previous_top:
            yield "delta"
        elif baseline > previous_top:
            yield "gap"
        else:
            yield "overlap"
    if any(since <= opset.baseline for opset in opsets for _, since in opset.schemas):
        yield "schema-below-baseline"


def _generate_opset(
    source: Source, domain: str, baseline: int, allow_old_schemas: bool = False
) -> Opset:
    """Generate an opset. With `allow_old_schemas`, since-versions may be `baseline` or lower."""
    top = baseline + source.integer(1, 3)
    min_version = 1 if allow_old_schemas and source.chance(0.25) else baseline + 1
    schemas = [
        (source.choice(_NAMES), source.integer(min_version, top)) for _ in source.repeat(3, 0.6)
    ]
    return Opset(domain, baseline, top, tuple(dict.fromkeys(schemas)))


# Offsets from the top of one opset to the baseline of the next: positive for a gap, and negative
# for an overlap.
_DELTA_OFFSETS = expand_weights((0, 3), (1, 1), (2, 1))
_SMALL_DELTA_OFFSETS = expand_weights((0, 2), (1, 1))
_OVERLAP_OFFSETS = (0, 1, -1, -2, -9)


def _generate_layers(
    source: Source, offsets: tuple[int, ...], allow_old_schemas: bool = False
) -> Layering:
    """Generate registries of one opset each, separated by one of `offsets`, in random order."""
    layers: list[tuple[Opset, ...]] = []
    top = 0
    for index in source.repeat(4, 0.6, min_count=1):
        baseline = max(top + source.choice(offsets), 0) if index > 0 else 0
        opset = _generate_opset(source, DOMAIN, baseline, allow_old_schemas)
        layers.insert(index - source.integer(0, index), (opset,))
        top = opset.top
    return Layering(tuple(layers), Request(DOMAIN, NAME, source.integer(0, top + 1)))


def _generate_layers_with_similar_domain(source: Source) -> Layering:
    """Generate layers, and add an opset of a similarly named domain to one, or as a new layer."""
    case = _generate_layers(source, _SMALL_DELTA_OFFSETS)
    layers = [*case.layers, ()]
    index = source.integer(0, len(layers) - 1)
    domain = source.choice(_SIMILAR_DOMAIN_NAMES)
    baseline = source.integer(0, 4)
    layers[index] += (_generate_opset(source, domain, baseline, allow_old_schemas=True),)
    return Layering(tuple(layers), case.request)


def _generate_single_registry(source: Source) -> Layering:
    """Generate one registry, whose second opset may repeat a domain or exceed its own top."""
    first_opset = _generate_opset(source, DOMAIN, source.integer(0, 3), allow_old_schemas=True)
    opsets = [first_opset]
    if source.chance(0.5):
        domain = source.choice((DOMAIN, *_SIMILAR_DOMAIN_NAMES))
        second_opset = _generate_opset(source, domain, source.choice((first_opset.top, 0)))
        if source.chance(0.3):
            second_opset = second_opset._replace(schemas=((NAME, second_opset.top + 1),))
        opsets.append(second_opset)
    request = Request(DOMAIN, NAME, source.integer(0, first_opset.top + 2))
    return Layering((tuple(opsets),), request)


def _generate_layer_over_built_ins(source: Source) -> Layering:
    """Generate one layer whose versions are relative to the target's newest built-in opset."""
    name = source.choice((*_BUILT_IN_VERSIONS, NAME))
    baseline = source.choice((0, 1, -1, -10))
    top = baseline + source.integer(1, 4)
    schemas = ((name, source.integer(baseline + 1, top)),) if source.chance(0.3) else ()
    request = Request("", name, baseline + source.integer(0, 6) - 1)
    opset = Opset("", baseline, top, schemas)
    return Layering(((opset,),), request)


_LAYERING_KIND = CaseKind(Layering, _extract_layering_features)
DELTAS = GeneratedCases(_LAYERING_KIND, lambda source: _generate_layers(source, _DELTA_OFFSETS))
OVERLAPS = GeneratedCases(
    _LAYERING_KIND,
    lambda source: _generate_layers(source, _OVERLAP_OFFSETS, allow_old_schemas=True),
)
LAYERED_SIMILAR_DOMAINS = GeneratedCases(_LAYERING_KIND, _generate_layers_with_similar_domain)
REGISTRIES = GeneratedCases(_LAYERING_KIND, _generate_single_registry)
OVER_BUILT_INS = GeneratedCases(_LAYERING_KIND, _generate_layer_over_built_ins)
