"""Opset imports of a model, including duplicates, the ai.onnx alias and invalid versions."""

from collections.abc import Iterator

from msgspec import Struct

from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.source import Source
from opconform.reference_impl.opset.imports import MAX_OPSET, canonicalize_domain

Imports = tuple[tuple[str, int], ...]


class SingleNodeModel(Struct, frozen=True, gc=False):
    """A model with `imports` and one node, of the operator `name` in `domain`."""

    imports: Imports
    domain: str
    name: str

    def __str__(self) -> str:
        imports = ", ".join(f"({domain!r}, {version})" for domain, version in self.imports)
        return f"a node {self.name} of the domain {self.domain!r}, under the imports {imports}"


def _extract_features(model: SingleNodeModel) -> Iterator[str]:
    yield "model"
    imported_domains = [canonicalize_domain(domain) for domain, _ in model.imports]
    import_count = imported_domains.count(canonicalize_domain(model.domain))
    if import_count == 0:
        yield "domain-not-imported"
    elif import_count > 1:
        yield "domain-imported-twice"
    if model.domain == "ai.onnx":
        yield "node-in-ai.onnx"
    if any(domain == "ai.onnx" for domain, _ in model.imports):
        yield "import-of-ai.onnx"
    if any(abs(version) > MAX_OPSET for _, version in model.imports):
        yield "opset-past-int32"


_NODES = (("", "Softmax"), ("", "Relu"), ("", "Upsample"), ("ai.onnx.ml", "LabelEncoder"))
_OPSETS = {"": (13, 11, 14, 12, 10, 9, 7, 6, 1, 20), "ai.onnx.ml": (1, 2, 3, 4)}
_EXTREME_OPSETS = (0, -1, 99, MAX_OPSET, 2**31, 2**63 - 1, -(2**31) - 1)


def _generate_import(
    source: Source, domain: str, extreme_probability: float = 0
) -> tuple[str, int]:
    """Generate an import of `domain`, with an extreme version at `extreme_probability`."""
    version = source.choice(_OPSETS[domain])
    if extreme_probability and source.chance(extreme_probability):
        version = source.choice((version + 2**32, *_EXTREME_OPSETS, version - 2**32))
    if domain == "" and source.chance(0.2):
        domain = "ai.onnx"
    return domain, version


def _generate_model(source: Source) -> SingleNodeModel:
    domain, name = source.choice(_NODES)
    imports = [_generate_import(source, domain, extreme_probability=0.2)]
    for _ in source.repeat(2, 0.3):
        other_domain = source.choice(("", "ai.onnx.ml"))
        imports.append(_generate_import(source, other_domain, extreme_probability=0.05))
    if source.chance(0.05):
        imports[0] = ("test", 1)
    if domain == "" and source.chance(0.1):
        domain = "ai.onnx"
    return SingleNodeModel(tuple(imports), domain, name)


def _generate_model_with_multiple_imports(source: Source) -> SingleNodeModel:
    domain, name = source.choice(_NODES)
    imports = [_generate_import(source, domain)]
    for _ in source.repeat(3, 0.4, min_count=1):
        imports.append(_generate_import(source, source.choice((domain, "", "ai.onnx.ml"))))
    return SingleNodeModel(tuple(imports), domain, name)


_CASE_KIND = CaseKind(SingleNodeModel, _extract_features)
MODELS = GeneratedCases(_CASE_KIND, _generate_model)
MODELS_WITH_MULTIPLE_IMPORTS = GeneratedCases(_CASE_KIND, _generate_model_with_multiple_imports)
