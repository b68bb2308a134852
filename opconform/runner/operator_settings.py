"""The rules and inputs that are disabled for each operator, by the user or by default."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from opconform.adapters.operator_selection import get_namespace, matches_operator
from opconform.conformance.ops.rules import get_operator_rules
from opconform.fuzz.operators.calls import OperatorSchema
from opconform.fuzz.operators.constraints.parsing import (
    ConstraintError,
    UnknownArgumentError,
    parse_constraints,
)
from opconform.fuzz.operators.error_hints import USABLE_DTYPES
from opconform.fuzz.operators.limits import NO_LIMITS, OperatorLimits
from opconform.reports.errors import UsageError, suggest_name

_LIST_FIELDS = ("skip_rules", "skip_layouts", "skip_inputs", "skip_dtypes", "constants")
_GLOB_CHARACTER = re.compile(r"[*?\[]")
_OPERATOR_NAME = re.compile(r"[\w.]+::\w+(\.(?!default$)\w+)?")


class OperatorSettings:
    def __init__(self, table: Any, source: str = "operators") -> None:
        """`table` maps operator names or globs to tables of limits. Errors name it as `source`."""
        if not isinstance(table, Mapping):
            raise UsageError(f"{source} must hold a table for each operator")
        self._source = source
        self._user_globs: list[str] = [*table]
        self._limits = {glob: self._parse_limits(glob, table[glob]) for glob in table}

    def add_defaults(self, tables: Mapping[str, Any]) -> None:
        """Add a backend's default `tables`. A user's table of the same name replaces one."""
        defaults = {glob: self._parse_limits(glob, table) for glob, table in tables.items()}
        self._limits = defaults | self._limits

    def _parse_limits(self, glob: str, table: Any) -> OperatorLimits:
        location = f"{self._source}.{glob!r}"
        if ":" not in glob and glob != "*":
            raise UsageError(f"{location} needs its namespace, as in 'mine::{glob}'")
        try:
            limits = msgspec.convert(table, OperatorLimits)
        except msgspec.ValidationError as error:
            keys = ", ".join(OperatorLimits.__struct_encode_fields__)
            raise UsageError(f"{location}: {error}. The keys are {keys}") from None
        for rule in limits.skip_rules:
            if not any(fnmatchcase(name, rule) for name in get_operator_rules()):
                rule_ids = ", ".join(get_operator_rules())
                raise UsageError(f"{location}: no rule matches {rule!r}; they are {rule_ids}")
        if unknown_dtypes := {*limits.skip_dtypes} - USABLE_DTYPES:
            dtype = min(unknown_dtypes)
            raise UsageError(f"{location}: {dtype!r} is not a dtype, such as 'float16'")
        for name, (low, high) in limits.ranges.items():
            if not low <= high:
                raise UsageError(f"{location}: the range of {name} must run from low to high")
        return limits

    def find_unused_tables(
        self,
        selected: Collection[str],
        registered: Collection[str],
        closed_namespaces: Collection[str] = (),
    ) -> list[str]:
        """Return a warning for each of the user's tables that matches no `selected` operator.

        Such a table may be for another module. If it cannot be, raise `UsageError`. No module
        can add to the `registered` operators of `closed_namespaces`.
        """
        warnings = {}
        for glob in self._user_globs:
            if any(matches_operator(name, glob) for name in selected):
                continue
            warnings[glob] = f"the operator settings for {glob!r} match no operator of this run"
            if any(matches_operator(name, glob) for name in registered):
                continue
            if cause := _explain_misspelling(glob, registered, closed_namespaces):
                hint = suggest_name(glob, registered, "correct it, or delete the table")
                raise UsageError(f"{self._source}.{glob!r} {cause}: {hint}")
            if hint := suggest_name(glob, selected, ""):
                warnings[glob] += f": {hint}"
        return list(warnings.values())

    def get_limits(self, operator: OperatorSchema) -> OperatorLimits:
        """Merge the limits of every table that matches `operator`."""
        parameter_names = [parameter.name for parameter in operator.parameters]
        exact_limits = self._limits.get(operator.name, NO_LIMITS)
        if unknown_names := {*exact_limits.ranges, *exact_limits.constants} - {*parameter_names}:
            raise UsageError(
                f"{self._source}: {operator.name} has no argument {min(unknown_names)!r}; "
                f"it has {', '.join(parameter_names)}"
            )
        matches = [
            limits for glob, limits in self._limits.items() if matches_operator(operator.name, glob)
        ]
        if not matches:
            return NO_LIMITS
        merged_lists: dict[str, Any] = {
            field: tuple(item for limits in matches for item in getattr(limits, field))
            for field in _LIST_FIELDS
        }
        ranges = {
            name: bounds
            for limits in matches
            for name, bounds in limits.ranges.items()
            if name in parameter_names
        }
        for field in ("constraints", "not_constraints"):
            merged_lists[field] = tuple(
                normalized
                for limits in matches
                for text in getattr(limits, field)
                for normalized in self._normalize_constraint(
                    text, operator, field, limits is exact_limits
                )
            )
        preconditions = {limits.precondition for limits in matches} - {""}
        if len(preconditions) > 1:
            raise UsageError(
                f"{self._source}: more than one table gives {operator.name} a precondition"
            )
        return OperatorLimits(
            reason="; ".join(limits.reason for limits in matches),
            ranges=ranges,
            precondition=min(preconditions, default=""),
            **merged_lists,
        )

    def _normalize_constraint(
        self, text: str, operator: OperatorSchema, field: str, is_exact: bool
    ) -> list[str]:
        """Return the constraints in `text` as reports spell them.

        Unless the table `is_exact`, it is for several operators, and some may lack an argument.
        """
        if text.strip() == "*" and field == "not_constraints":
            return ["*"]
        try:
            return [*map(str, parse_constraints(text, operator))]
        except ConstraintError as error:
            if isinstance(error, UnknownArgumentError) and not is_exact:
                return []
            raise UsageError(
                f"{self._source}: {text[:80]!r} is not a constraint of {operator.name}: {error}"
            ) from None


def _explain_misspelling(
    glob: str, registered: Collection[str], closed_namespaces: Collection[str]
) -> str:
    """Explain why no module could register an operator for `glob`, or return "" if one could."""
    if any(matches_operator(name.lower(), glob.lower()) for name in registered):
        return "differs from an operator's name only in case"
    if _GLOB_CHARACTER.search(glob):
        return ""
    if not _OPERATOR_NAME.fullmatch(glob):
        return "is not an operator name"
    return "is not an operator of this release" if get_namespace(glob) in closed_namespaces else ""
