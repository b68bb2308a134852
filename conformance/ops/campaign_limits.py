"""When the campaign of a rule on an operator stops early."""

import math

from msgspec.structs import replace

from opconform.conformance.ops.deferrals import LAYOUT_RULE
from opconform.fuzz.engine.campaign import CampaignLimits
from opconform.fuzz.operators.calls import OperatorSchema
from opconform.reports.model import INPUT_SEARCH_RULE_ID

DEFAULT_LIMITS = CampaignLimits(
    max_triage_seconds=15, max_repeated_failures=60, max_crashes=40, max_hangs=12
)
_LIMITS_WITHOUT_EARLY_STOP = replace(DEFAULT_LIMITS, max_repeated_failures=math.inf)
_FEW_REPEATS_LIMITS = replace(DEFAULT_LIMITS, max_repeated_failures=6)
_SEARCH_LIMITS = replace(_LIMITS_WITHOUT_EARLY_STOP, max_crashes=120)


def get_limits(operator: OperatorSchema, rule_id: str, is_needed_by_others: bool) -> CampaignLimits:
    """`is_needed_by_others` says that other rules select their calls by this rule's outcomes."""
    if rule_id == INPUT_SEARCH_RULE_ID:
        return _SEARCH_LIMITS
    if operator.has_planned_outputs and rule_id == LAYOUT_RULE:
        return _FEW_REPEATS_LIMITS
    if is_needed_by_others or operator.has_planned_outputs:
        return _LIMITS_WITHOUT_EARLY_STOP
    return _FEW_REPEATS_LIMITS if operator.is_interpreted else DEFAULT_LIMITS
