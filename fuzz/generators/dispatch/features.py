"""Feature extraction for dispatcher programs.

As with schemas, the simplest choice of each kind (such as the CPU key) has no feature.
"""

import re
from collections.abc import Iterator

from opconform.fuzz.generators.dispatch.steps import (
    CallStep,
    DefineStep,
    FallbackStep,
    Kernel,
    LegacyStep,
    Program,
    RegisterStep,
    ReleaseStep,
    Value,
)
from opconform.fuzz.generators.schema.features import (
    extract_constant_features,
    extract_schema_features,
)
from opconform.reference_impl import SchemaError, keys, parse_schema

_KEY_CLASSES = {
    keys.IMPLICIT: "implicit",
    keys.EXPLICIT: "explicit",
    keys.NON_FUNCTIONAL: "non-functional",
    "BackendSelect": "backend-select",
    "Meta": "meta",
    "CPU": "",
}
_IGNORED_FEATURES = {"namespace", "argument-or-result", "odd-name"}
_MERGED_FEATURES = dict.fromkeys(("int", "float", "Scalar", "int-value", "float-value"), "number")


def _classify_key(key: str) -> str:
    if key in _KEY_CLASSES:
        return _KEY_CLASSES[key]
    if key.startswith(keys.AUTOGRAD):
        return "autograd"
    return "accelerator" if key in keys.DEVICES else "non-dense"


def extract_program_features(program: Program) -> set[str]:
    features = {_MERGED_FEATURES.get(name, name) for name in _extract_step_features(program)}
    return features - _IGNORED_FEATURES


def _extract_step_features(program: Program) -> Iterator[str]:
    # The registrations that have not been released, by step number.
    defined_operators: dict[int, str] = {}
    registered_kernels: dict[int, tuple[str, str]] = {}
    schemas_without_overload: dict[int, str] = {}
    result_counts: dict[str, int] = {}
    for step_number, step in enumerate(program.steps, 1):
        match step:
            case DefineStep(schema):
                operator = schema.partition("(")[0]
                yield "definition"
                if operator in defined_operators.values():
                    yield "second-definition"
                    continue
                yield from extract_schema_features(schema)
                base_schema = re.sub(r"\.\w+\(", "(", schema, count=1)
                if any(
                    base_schema == schemas_without_overload[number] for number in defined_operators
                ):
                    yield "overloads-of-one-signature"
                defined_operators[step_number] = operator
                schemas_without_overload[step_number] = base_schema
                result_counts[operator] = _count_results(schema)
            case RegisterStep(operator, key, kernel):
                yield "kernel"
                if key_class := _classify_key(key):
                    yield f"{key_class}-kernel"
                yield from _extract_kernel_features(kernel, result_counts.get(operator))
                if (operator, key) in registered_kernels.values():
                    yield "override"
                if operator not in defined_operators.values():
                    yield "kernel-before-definition"
                registered_kernels[step_number] = operator, key
            case FallbackStep(key, kernel):
                yield "alias-fallback" if key in keys.ALIASES else "fallback"
                if key in keys.AUTOGRAD_KEYS:
                    yield "autograd-fallback"
                yield from _extract_kernel_features(kernel, None)
            case LegacyStep(links):
                yield "legacy"
                yield from (f"legacy-{function}" for _, function in links)
            case ReleaseStep(released_number):
                yield "release"
                defined_operators.pop(released_number, None)
                registered_kernels.pop(released_number, None)
            case CallStep():
                yield from _extract_call_features(step)


def _count_results(schema: str) -> int:
    try:
        return len(parse_schema(schema).results)
    except SchemaError:
        return 0


def _extract_kernel_features(kernel: Kernel, declared_result_count: int | None) -> Iterator[str]:
    if kernel.action != "return":
        yield kernel.action
    if kernel.form != "function":
        yield f"{kernel.form}-kernel"
    if kernel.signature:
        yield "typed-kernel"
    elif declared_result_count is not None and len(kernel.returns) != declared_result_count:
        yield (
            "too-few-results" if len(kernel.returns) < declared_result_count else "too-many-results"
        )


def _extract_call_features(call: CallStep) -> Iterator[str]:
    if call.boxed:
        yield "boxed-call"
    if call.keywords:
        yield "keywords"
    yield from (f"{key_class}-call" for key_class in map(_classify_key, call.keys) if key_class)
    yield from _extract_value_features([*call.arguments, *(value for _, value in call.keywords)])


def _extract_value_features(value: Value) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _extract_value_features(item)
    elif not isinstance(value, dict):
        yield from extract_constant_features(value)
    elif "tensor" in value:
        if key_class := _classify_key(value["tensor"]):
            yield f"{key_class}-call"
        if not value.get("autograd", True):
            yield "inference-tensor"
    elif "float" in value:
        yield from ("float-value", "non-finite")
    else:
        yield from _extract_value_features(value.get("tuple") or value.get("dict") or [])
