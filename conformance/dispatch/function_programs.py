"""Helpers with which a rule runs on a registry that maps names to functions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from opconform.conformance.dispatch.function_checks import FunctionProgramCheck
from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.generators.dispatch.features import extract_program_features
from opconform.fuzz.generators.dispatch.function_steps import (
    FunctionProgram,
    extract_function_features,
)
from opconform.fuzz.generators.dispatch.steps import Program
from opconform.fuzz.rule import Check, Rule
from opconform.fuzz.source import Source

FUNCTION_METHODS = ("register_function", "call_function")
FunctionGenerator = Callable[[Source], FunctionProgram]


class _AnyProgramKind(CaseKind[Any]):
    """The kind of a rule whose cases are dispatcher programs or function programs."""

    def decode_case(self, data: Any) -> Program | FunctionProgram:
        if isinstance(data, dict) and "function_steps" in data:
            return msgspec.convert(data, FunctionProgram)
        return msgspec.convert(data, Program)


def _extract_features(program: Any) -> set[str]:
    if type(program) is FunctionProgram:
        return extract_function_features(program)
    return extract_program_features(program)


_ANY_PROGRAM_KIND = _AnyProgramKind(Program, _extract_features)
_FUNCTION_PROGRAM_KIND = CaseKind(FunctionProgram, extract_function_features)


def build_function_cases(generate: FunctionGenerator) -> GeneratedCases[FunctionProgram]:
    return GeneratedCases(_FUNCTION_PROGRAM_KIND, generate)


def extend_to_function_registries(
    generate: FunctionGenerator, *extra_methods: str
) -> Callable[[Rule[Any]], Rule[Any]]:
    """Return a decorator that lets a dispatcher's rule run on a function registry too.

    Such a target gets its cases from `generate`, and needs `extra_methods` besides
    `FUNCTION_METHODS`.
    """

    def extend_rule(rule: Rule[Any]) -> Rule[Any]:
        build_dispatcher_check = rule.build_check

        def build_check(program: Any, target: Any) -> Check:
            if type(program) is not FunctionProgram:
                return build_dispatcher_check(program, target)
            return FunctionProgramCheck(program)

        return replace(
            rule,
            needs=(f"{'+'.join(rule.needs)}|{'+'.join((*FUNCTION_METHODS, *extra_methods))}",),
            cases=replace(rule.cases, kind=_ANY_PROGRAM_KIND),
            alternative_cases=GeneratedCases(_ANY_PROGRAM_KIND, generate),
            build_check=build_check,
        )

    return extend_rule
