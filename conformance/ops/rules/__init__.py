"""The rules on operators. Each module defines one, as `RULE`, and is discovered here."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from opconform.conformance.ops.rule import OperatorRule
from opconform.fuzz.operators.contents import get_sample_pools


@cache
def get_operator_rules() -> dict[str, OperatorRule]:
    """Return the rules by id, in the order of a report."""
    get_sample_pools()  # a fork server calls this, and each worker would compute them again
    rules = [import_module(f"{__name__}.{module.name}").RULE for module in iter_modules(__path__)]
    return {rule.id: rule for rule in sorted(rules, key=lambda rule: rule.report_order)}
