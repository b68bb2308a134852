"""The drawings of a failure, which the suite of its rule provides."""

from collections.abc import Iterable
from pkgutil import resolve_name

from opconform.reports.model import Failure
from opconform.reports.render.drawings import Drawing
from opconform.runner.rule_registry import get_all_rules

# By suite. They are imported on first use, since a run without an HTML report needs none.
_DRAW_FUNCTION_NAMES = {
    "dispatch": "draw_dispatch_tables",
    "ops": "draw_operator_tensors",
    "opset": "draw_opset_spans",
    "tensor": "draw_layouts",
}


def draw_failure(rule_id: str, failure: Failure) -> Iterable[Drawing]:
    suite, rule = rule_id.partition(".")[0], get_all_rules().get(rule_id)
    if not (rule and suite in _DRAW_FUNCTION_NAMES):
        return ()
    draw = resolve_name(f"opconform.conformance.{suite}.figures:{_DRAW_FUNCTION_NAMES[suite]}")
    drawings: Iterable[Drawing] = draw(rule.cases.kind.decode_case(failure.case), failure)
    return drawings
