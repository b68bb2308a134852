"""Failures that one rule observes, but whose cause another rule reports.

Such a case is discarded if an owning rule fails for the same call, so that one cause is reported
once. Otherwise, as when the owning rules are not selected, the observing rule reports it.
"""

from typing import NamedTuple

MEMORY_RULE = "ops.memory"
LAYOUT_RULE = "ops.layout"
REPEAT_RULE = "ops.repeatable"
FAKE_RULE = "ops.fake"
BACKWARD_RULE = "ops.backward"
GRADIENT_RULE = "ops.gradient"
AUTOCAST_RULE = "ops.autocast"
TRACE_RULE = "ops.trace"

# The `what` of each failure that is deferred. Baselines store these strings.
VARIES = "result varies"
READS_POISON = "result depends on memory"
FAKE_KERNEL = "fake kernel"
EAGER_BACKWARD = "eager backward"
BACKWARD_FAULT = "backward memory"

CRASHES_ELSEWHERE = "the call crashes, or corrupts memory, under another rule too"
NOT_RECURRING = "the case failed once, in a process that earlier calls had affected"


class Deferral(NamedTuple):
    discard_reason: str
    owners: tuple[str, ...]
    """The ids of the rules that report the cause. The last is given the case at once."""


DEFERRALS = {
    VARIES: Deferral("identical calls give different results", (REPEAT_RULE, MEMORY_RULE)),
    READS_POISON: Deferral("the result depends on unwritten or adjacent memory", (MEMORY_RULE,)),
    FAKE_KERNEL: Deferral("the fake kernel is wrong for the call", (FAKE_RULE,)),
    EAGER_BACKWARD: Deferral("the backward raises an error without tracing", (GRADIENT_RULE,)),
    BACKWARD_FAULT: Deferral("the backward misuses memory", (BACKWARD_RULE,)),
}
