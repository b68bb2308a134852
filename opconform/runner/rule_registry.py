"""The registry of rules, by id."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from opconform.adapters.targets import get_schema_corpus_unavailable_reason, load_schema_corpus
from opconform.conformance.allowlist import rules as allowlist_rules
from opconform.conformance.dispatch import (
    call_rules,
    choice_rules,
    concurrent_rules,
    function_rules,
    kernel_key_rules,
    legacy_rules,
    registration_rules,
)
from opconform.conformance.opset import audit_rules, kernel_rules, lookup_rules
from opconform.conformance.schema import rules as schema_rules
from opconform.conformance.schema import unknown_type_rules
from opconform.conformance.tensor import differential_rules, property_rules
from opconform.conformance.tensor.dlpack import rules as dlpack_rules
from opconform.fuzz.rule import Rule
from opconform.reports.errors import UsageError, suggest_name

_RULE_MODULES = (
    schema_rules,
    unknown_type_rules,
    registration_rules,
    choice_rules,
    call_rules,
    function_rules,
    legacy_rules,
    kernel_key_rules,
    concurrent_rules,
    property_rules,
    differential_rules,
    dlpack_rules,
    lookup_rules,
    kernel_rules,
    audit_rules,
    allowlist_rules,
)


@cache
def get_target_rules() -> dict[str, Rule[Any]]:
    """Return the rules of `opconform run`: each module's list `RULES`, or else its globals."""
    rules: list[Rule[Any]] = [
        schema_rules.define_corpus_rule(load_schema_corpus, get_schema_corpus_unavailable_reason)
    ]
    for module in _RULE_MODULES:
        members = getattr(module, "RULES", vars(module).values())
        rules += [member for member in members if isinstance(member, Rule)]
    return {rule.id: rule for rule in rules}


@cache
def get_all_rules() -> dict[str, Rule[Any]]:
    """Return the target rules and the operator rules, which take longer to import."""
    from opconform.conformance.ops.rules import get_operator_rules

    return get_target_rules() | get_operator_rules()


def load_backend_rules() -> Mapping[str, Rule[Any]]:
    """Return the operator rules, and import their requests, which each worker would repeat."""
    import numpy.ma  # noqa: F401  (`np.unique` imports it)

    from opconform.conformance.ops import rules, validity  # noqa: F401
    from opconform.fuzz.engine import list_provider  # noqa: F401

    return rules.get_operator_rules()


def is_operator_rule(rule_id: str) -> bool:
    return rule_id.startswith("ops.")


def select_rules(
    globs: Sequence[str], rules: Mapping[str, Rule[Any]] | None = None
) -> list[Rule[Any]]:
    """Return the `rules` that match any of `globs`, or all of them if `globs` is empty.

    `rules` defaults to the target rules. Raise `UsageError` for a glob without a match.
    """
    rules = rules or get_target_rules()
    for glob in globs:
        if not any(fnmatchcase(rule_id, glob) for rule_id in rules):
            if is_operator_rule(glob) and rules is get_target_rules():
                raise UsageError(f"the rules {glob!r} are on operators: run `opconform ops`")
            suites = {f"{rule_id.partition('.')[0]}.*" for rule_id in rules}
            hint = suggest_name(glob, [*rules, *sorted(suites)], "no rule id is similar.")
            raise UsageError(f"no rule matches {glob!r}: {hint} `opconform rules` lists them")
    return [
        rule
        for rule in rules.values()
        if not globs or any(fnmatchcase(rule.id, glob) for glob in globs)
    ]


def selects_operator_rule(glob: str) -> bool:
    """Return whether `glob` matches an operator rule. Raise `UsageError` if it matches no rule."""
    return any(is_operator_rule(rule.id) for rule in select_rules([glob], get_all_rules()))


def _format_requirement(requirement: str) -> str:
    alternatives = [f"`{methods}`".replace("+", "` with `") for methods in requirement.split("|")]
    return " or ".join(alternatives if len(alternatives) <= 3 else [*alternatives[:2], "the like"])


def format_rules_markdown(rules: Sequence[Rule[Any]]) -> str:
    lines = ["# Rules", "", "This page is the output of `opconform rules --markdown`."]
    suite = ""
    for rule in rules:
        if not rule.id.startswith(f"{suite}."):
            suite = rule.id.partition(".")[0]
            header = "| rule | kind | statement | needs | rests on |"
            lines += ["", f"## {suite}", "", header, "|---" * 5 + "|"]
        needs = ", ".join(map(_format_requirement, rule.needs))
        cells = (f"`{rule.id}`", rule.kind, rule.statement, needs, rule.rests_on)
        lines.append(f"| {' | '.join(cell.replace('<', '&lt;') for cell in cells)} |")
    return "\n".join(lines)
