"""Draws registries, imports and kernels as spans over the opsets that they cover."""

from collections.abc import Iterator, Sequence

from opconform.conformance.opset.audit_rules import KernelReachabilityCheck, OperatorLoadCheck
from opconform.fuzz.generators.opset.kernel_ranges import KernelChoice
from opconform.fuzz.generators.opset.opset_imports import SingleNodeModel
from opconform.fuzz.generators.opset.opsets import Layering, SchemaRegistrations
from opconform.reference_impl.opset.imports import canonicalize_domain
from opconform.reference_impl.opset.ranges import serves_version
from opconform.reports.model import Failure
from opconform.reports.render.drawings import OpsetSpan, SpansDrawing

Lane = tuple[str, Sequence[OpsetSpan]]
"""One row of a drawing: its label and its spans."""


def draw_opset_spans(case: object, failure: Failure) -> Iterator[SpansDrawing]:
    match case:
        case Layering():
            yield _draw_registries(case)
        case SchemaRegistrations():
            yield _draw_versions(case)
        case KernelChoice():
            yield _draw_kernels(case)
        case SingleNodeModel() if len(case.imports) > 1:
            yield _draw_imports(case)
        case OperatorLoadCheck(_, name, opset) if failure.what == "hole":
            spans = [
                OpsetSpan(opset, opset, "loads", "chosen"),
                OpsetSpan(opset + 1, opset + 1, "gap", "gap"),
            ]
            yield SpansDrawing(f"Where {name} loads", [(name, spans)], opset + 1)
        case KernelReachabilityCheck(_, name, first, last):
            span = OpsetSpan(first, last or first, "no schema allows its types", "gap")
            yield SpansDrawing(f"The range of this kernel of {name}", [("kernel", [span])])


def _draw_imports(model: SingleNodeModel) -> SpansDrawing:
    lanes: list[Lane] = []
    for domain, opset in model.imports:
        is_node_domain = canonicalize_domain(domain) == canonicalize_domain(model.domain)
        span = OpsetSpan(opset, opset, "", "plain" if is_node_domain else "muted")
        lanes.append((f"import of {domain!r}", [span]))
    return SpansDrawing("The model's imports, in order", lanes)


def _draw_registries(case: Layering) -> SpansDrawing:
    domain, name, requested_opset = case.request
    lanes: list[Lane] = []
    for registry_index, layer in enumerate(case.layers):
        for opset in layer:
            if opset.domain != domain:
                continue
            versions = [f"{name}-{since}" for operator, since in opset.schemas if operator == name]
            span = OpsetSpan(opset.baseline + 1, opset.top, ", ".join(versions) or "no change")
            lanes.append((f"registry {registry_index}", [span]))
    lanes += _build_gap_lanes(lanes, "no registry")
    note = "A registry holds what changed after its baseline, up to its top."
    return SpansDrawing(f"Registries of {domain!r}", lanes, requested_opset, note)


def _draw_versions(case: SchemaRegistrations) -> SpansDrawing:
    domain, name, opset = case.request
    starts = sorted({schema.since for schema in case.schemas if schema[:2] == (domain, name)})
    ends = [*(start - 1 for start in starts[1:]), max(opset, *starts)]
    spans = [
        OpsetSpan(first, last, f"{name}-{first}", "chosen" if first <= opset <= last else "plain")
        for first, last in zip(starts, ends, strict=True)
    ]
    return SpansDrawing(f"Versions of {name} in {domain!r}", [(name, spans)], opset)


def _draw_kernels(case: KernelChoice) -> SpansDrawing:
    lanes: list[Lane] = []
    lanes_with_node_dtype: list[Lane] = []
    for index, (first, last, dtype) in enumerate(case.kernels):
        label = dtype or "any type"
        span = OpsetSpan(first, last or first, f"{label}, open" if last is None else label)
        lane = (f"kernel {index}", [span])
        lanes.append(lane)
        if dtype not in (None, case.dtype):
            span.style = "muted"
            continue
        lanes_with_node_dtype.append(lane)
        if serves_version((first, last, {}), case.opset):
            span.style = "chosen"
    lanes += _build_gap_lanes(lanes_with_node_dtype, "no kernel")
    note = f"A green kernel covers the {case.dtype} node's opset."
    return SpansDrawing("Kernel ranges", lanes, case.opset, note)


def _build_gap_lanes(lanes: Sequence[Lane], label: str) -> list[Lane]:
    """Return a lane named `label` with the gaps between the spans of `lanes`, if there are any."""
    ranges = sorted((span.first, span.last) for _, spans in lanes for span in spans)
    gaps = []
    last_covered = ranges[0][1] if ranges else 0
    for first, last in ranges:
        if first > last_covered + 1:
            gaps.append(OpsetSpan(last_covered + 1, first - 1, "gap", "gap"))
        last_covered = max(last_covered, last)
    return [(label, gaps)] if gaps else []
