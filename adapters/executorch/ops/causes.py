"""The cause of a failure, as far as its evidence shows one that other kernels may share."""

from itertools import combinations

from opconform.conformance.ops.rules.out import OutCase
from opconform.conformance.ops.rules.rank import RankCase
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.cases import OperatorCase
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.workers.crash_site import SITE_PREFIX


def describe_cause(case: OperatorCase, failure: Failed) -> str:
    if failure.is_abort and failure.site:
        return f"an assertion in {failure.site.removeprefix(SITE_PREFIX)}"
    if isinstance(case, RankCase):
        return f"a tensor of rank {case.rank} is neither handled nor rejected"
    if isinstance(case, OutCase):
        return f"an out tensor of another {case.aspect} is neither handled nor rejected"
    operands = case.call.operands.values()
    if any(operand.layout for operand in operands):
        subject = "broadcast tensors" if _has_broadcasting(case.call) else "a tensor"
        return f"another dim order of {subject} is neither handled nor rejected"
    # The overloads of an operator usually share one source file.
    name = case.call.operator.partition(".")[0]
    features = sorted({*case.list_features(), failure.site} - {case.call.operator, ""})
    return ", ".join([f"{name}: {failure.what}", *features])


def _has_broadcasting(call: Call) -> bool:
    """Return whether the shapes of two tensors differ only where one has a size of 1."""
    shapes = {operand.sizes for operand in call.operands.values() if len(operand.sizes) > 1}
    return any(
        len(first) == len(second)
        and all(
            left == right or 1 in (left, right) for left, right in zip(first, second, strict=True)
        )
        for first, second in combinations(shapes, 2)
    )
