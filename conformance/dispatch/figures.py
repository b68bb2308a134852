"""Draws the dispatch table at the step where a program failed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from opconform.conformance.dispatch.checks import ACCEPTED, run_program
from opconform.conformance.dispatch.examples import Scenario
from opconform.conformance.dispatch.oracle import ReferenceDispatch
from opconform.fuzz.generators.dispatch import steps
from opconform.fuzz.generators.dispatch.values import decode_value
from opconform.reference_impl import KeySet, Tensor, parse_schema
from opconform.reference_impl.dispatch.binding import bind_arguments, compute_call_keys
from opconform.reference_impl.dispatch.table import choose_kernel
from opconform.reference_impl.keys import UNDEFINED, compute_dispatch_path
from opconform.reports.model import Failure
from opconform.reports.render.drawings import HighlightStyle, TableDrawing

_TableRow = tuple[str, str, str]
"""A dispatch key, the name of its kernel (empty if it has none), and the reason."""


def draw_dispatch_tables(case: object, failure: Failure) -> Iterator[TableDrawing]:
    """Yield the operator's dispatch table if `failure` is at a call or table query of `case`."""
    program = case.program if isinstance(case, Scenario) else case
    step_match = re.match(r"at step (\d+): ", failure.expected)
    if not (step_match and isinstance(program, steps.Program)):
        return
    step_number = int(step_match[1])
    *earlier_steps, step = program.steps[:step_number]
    if not isinstance(step, steps.CallStep | steps.ExplainStep):
        return
    registrations = _list_active_registrations(earlier_steps)
    # `choose_kernel` never calls a kernel, so the program's kernel descriptions are sufficient.
    kernels: dict[str, list[Any]] = defaultdict(list)
    fallbacks: dict[str, Any] = {}
    for registration in registrations:
        if isinstance(registration, steps.FallbackStep):
            fallbacks[registration.key] = registration.kernel
        if isinstance(registration, steps.RegisterStep) and registration.operator == step.operator:
            kernels[registration.key].append(registration.kernel)
    backend, lookup_keys = _list_lookup_keys(step, registrations)
    newest_kernels = {key: stack[-1] for key, stack in kernels.items()}
    rows = []
    for key in dict.fromkeys(lookup_keys):
        choice = choose_kernel(key, newest_kernels, fallbacks, backend)
        rows.append((key, choice.kernel.name if choice.kernel else "", str(choice)))
    rows += _list_unselected_kernels(kernels, {name for _, name, _ in rows})
    if kernels or fallbacks:
        queried_keys = lookup_keys if isinstance(step, steps.ExplainStep) else ()
        yield TableDrawing(
            f"The table of {step.operator} at step {step_number}",
            ("key", "kernel", "why", "outcome"),
            [*_annotate_rows(rows, failure, queried_keys)],
            "The step's keys come first, in the order in which the reference tries them.",
        )


def _list_unselected_kernels(
    kernels: dict[str, list[Any]], selected_names: set[str]
) -> list[_TableRow]:
    """Return a row for each of `kernels` whose name is not in `selected_names`."""
    rows = []
    for key, stack in kernels.items():
        for index, kernel in enumerate(stack):
            if kernel.name not in selected_names:
                is_newest = index == len(stack) - 1
                rows.append(
                    (key, kernel.name, "not selected by any key above" if is_newest else "replaced")
                )
    return rows


def _list_active_registrations(program_steps: list[steps.Step]) -> list[steps.Step]:
    """Return the registrations in `program_steps` that are accepted and not released."""
    outcomes = run_program(steps.Program(tuple(program_steps)), ReferenceDispatch())
    released_numbers = {
        step.registration_number for step in program_steps if isinstance(step, steps.ReleaseStep)
    }
    return [
        program_steps[step_number - 1]
        for step_number, outcome in outcomes.items()
        if outcome == ACCEPTED and step_number not in released_numbers
    ]


def _list_lookup_keys(
    step: steps.CallStep | steps.ExplainStep, registrations: list[steps.Step]
) -> tuple[str, list[str]]:
    """Return the backend of `step`, and the dispatch keys that it looks up, in order."""
    if isinstance(step, steps.ExplainStep):
        return UNDEFINED, [*step.keys]
    keys = KeySet.of("BackendSelect", *step.keys)
    for registration in registrations:
        if not isinstance(registration, steps.DefineStep):
            continue
        schema = parse_schema(registration.schema)
        if schema.operator == step.operator and not step.keys:
            keywords = {name: decode_value(value, Tensor) for name, value in step.keywords}
            stack = decode_value([*step.arguments], Tensor)
            if not step.boxed:
                stack = bind_arguments(schema, stack, keywords)
            keys = compute_call_keys(schema.arguments, stack)
    backend, path = compute_dispatch_path(keys)
    return backend, [key for key, _ in path if key != UNDEFINED or backend == UNDEFINED]


def _annotate_rows(
    rows: list[_TableRow], failure: Failure, queried_keys: Sequence[str]
) -> Iterator[tuple[HighlightStyle, tuple[str, ...]]]:
    """Add a highlight style and an outcome column to each of `rows`.

    The expected and actual kernels are read from the text of `failure`, because that text accounts
    for the target's dialect.
    """
    if failure.what == "changed":
        # A property compared two calls, so neither kernel is known to be the correct one.
        expected_label, actual_label = "ran before", "runs now"
    else:
        expected_label, actual_label = "should run", "ran instead"
    seen_names = set()
    for key, name, reason in rows:
        if not name:
            yield "muted", (key, "none", reason, "")
            continue
        is_first_row = name not in seen_names
        seen_names.add(name)
        is_expected = (is_first_row and repr(name) in failure.expected) or key in queried_keys
        did_run = is_first_row and repr(name) in failure.actual
        if is_expected:
            yield "chosen", (key, name, reason, "runs" if did_run else expected_label)
        elif did_run:
            yield "gap", (key, name, reason, actual_label)
        else:
            yield "plain", (key, name, reason, "")
