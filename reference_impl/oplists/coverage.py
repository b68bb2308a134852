"""Comparison of an operator list with the operators that models require."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeVar

from .model import CallRequirement, KernelRequirement, ListEntry, OperatorList
from .spelling import find_similar_name

RequirementT = TypeVar("RequirementT", bound=KernelRequirement | CallRequirement)
_MAX_SUGGESTIONS = 100
_MAX_UNKNOWN_NAMES = 3000


class CoverageGap(NamedTuple):
    operator: str
    reason: str
    models: list[str]


class CoverageComparison(NamedTuple):
    models_by_operator: dict[str, list[str]]
    """The models that require each operator."""
    gaps: list[CoverageGap]
    unused_entries: list[ListEntry]
    suggestions: dict[str, str]
    """Maps the name of each unused entry that looks misspelt to the operator that it resembles."""


def compare_coverage(
    operator_list: OperatorList[RequirementT],
    requirements_by_model: Mapping[str, Collection[RequirementT]],
    check_types: bool = True,
    known_operators: Collection[str] = (),
) -> CoverageComparison:
    """Return the requirements that `operator_list` does not meet, and its unused entries.

    If `check_types` is false, type restrictions are ignored. `known_operators` names every
    operator of the runtime, if available, and is used to suggest corrections.
    """
    # The inner dicts are ordered sets of model names.
    models_by_operator: dict[str, dict[str, None]] = defaultdict(dict)
    models_by_gap: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    used_entries: set[ListEntry] = set()
    unlisted_names = set()
    for model, requirements in requirements_by_model.items():
        for requirement in requirements:
            entries = list(operator_list.find_entries(requirement))
            used_entries.update(entries)
            if requirement.always_built:
                continue
            models_by_operator[str(requirement)][model] = None
            if reason := operator_list.explain_gap(requirement, check_types):
                models_by_gap[str(requirement), reason][model] = None
                if not entries:
                    unlisted_names.add(requirement.name)
    unused_entries = sorted(
        set(operator_list.entries) - used_entries, key=lambda entry: (entry.line, entry.text)
    )
    unknown_names = list(
        dict.fromkeys(entry.name for entry in unused_entries if entry.name not in known_operators)
    )
    return CoverageComparison(
        {operator: list(models) for operator, models in sorted(models_by_operator.items())},
        [CoverageGap(*gap, list(models)) for gap, models in sorted(models_by_gap.items())],
        unused_entries,
        _suggest_names(unknown_names[:_MAX_UNKNOWN_NAMES], sorted(unlisted_names), known_operators),
    )


def format_minimal_list(
    operator_list: OperatorList[RequirementT], requirements: Iterable[RequirementT]
) -> str:
    """Return the smallest list that meets `requirements`, in the format of `operator_list`.

    An operator that is always built is retained if it was listed, since some build systems do
    select it through the list.
    """
    retained = {
        requirement
        for requirement in requirements
        if not requirement.always_built or any(operator_list.find_entries(requirement))
    }
    return operator_list.format_minimal_list(retained)


def _suggest_names(
    unknown_names: list[str], unlisted_names: list[str], known_operators: Collection[str]
) -> dict[str, str]:
    """Map each of `unknown_names` to a similar operator, preferring one in `unlisted_names`."""
    suggestions = {
        name: find_similar_name(name, known_operators) for name in unknown_names[:_MAX_SUGGESTIONS]
    }
    suggestions |= {
        name: operator
        for operator in unlisted_names[:_MAX_SUGGESTIONS]
        if (name := find_similar_name(operator, unknown_names))
    }
    return {name: operator for name, operator in suggestions.items() if operator}
