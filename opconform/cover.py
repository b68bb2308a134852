"""`opconform cover`: checks that an operator list covers a set of models."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

from opconform.adapters.models.model import ModelRequirements, OptimizationOptions
from opconform.adapters.models.reading import read_model
from opconform.reference_impl.oplists.coverage import compare_coverage, format_minimal_list
from opconform.reference_impl.oplists.errors import ListError
from opconform.reference_impl.oplists.formats import make_empty_list, parse_operator_list
from opconform.reference_impl.oplists.model import OperatorList, Runtime
from opconform.reports.coverage import (
    CoverageReport,
    MissingOperator,
    NeededOperator,
    UnusedEntry,
    encode_coverage_report,
)
from opconform.reports.errors import UsageError
from opconform.reports.files import (
    check_outputs,
    get_file_identity,
    is_stream,
    read_bounded_file,
    write_atomically,
)
from opconform.reports.render.coverage_junit import render_coverage_junit
from opconform.reports.render.coverage_sarif import render_coverage_sarif

MAX_LIST_BYTES = 8 * 2**20
_REPORT_START = re.compile(rb'\s*(\{.*("covered"|sarif-schema)|(<\?xml.*)?<testsuite)', re.DOTALL)
_REPORT_START_BYTES = 256


def cover(
    source: str,
    model_files: Sequence[str],
    *,
    optimize: str | None = None,
    as_ort: bool = False,
    ignore_types: bool = False,
    write: str | None = None,
    json: str | None = None,
    junit: str | None = None,
    sarif: str | None = None,
) -> CoverageReport:
    """Check that the operator list `source` covers the models in `model_files`.

    `source` is a file name or a string of operator names. The keyword arguments correspond to
    the options of `opconform cover`.
    """
    outputs = {"write": write, "json": json, "junit": junit, "sarif": sarif}
    optimization = OptimizationOptions(optimize or "all", as_ort) if optimize or as_ort else None
    try:
        return _run_cover(source, model_files, optimization, not ignore_types, outputs)
    except BaseException:
        remove_stale_reports([json, junit, sarif], [source, *model_files])
        raise


def remove_stale_reports(report_files: Sequence[str | None], input_files: Sequence[str]) -> None:
    """Delete earlier reports, so that a run that fails leaves no passing report.

    A file with other content stays: it may be the external data of a model that was not read.
    """
    for name in filter(None, report_files):
        with suppress(OSError):
            path = Path(os.path.realpath(name))
            if is_stream(path) or get_file_identity(name) in map(get_file_identity, input_files):
                continue
            with path.open("rb") as file:
                is_report = _REPORT_START.match(file.read(_REPORT_START_BYTES))
            if is_report:
                path.unlink()


def _run_cover(
    source: str,
    model_files: Sequence[str],
    optimization: OptimizationOptions | None,
    check_types: bool,
    outputs: Mapping[str, str | None],
) -> CoverageReport:
    check_outputs(outputs, {name: f"the input {name}" for name in (source, *model_files)})
    # `Path.exists` raises `OSError` for a name that is too long.
    is_literal = "::" in source and not os.path.exists(source)  # noqa: PTH110
    text = source if is_literal else _read_list(Path(source))
    is_empty = not text.strip("\ufeff \t\r\n")
    if is_empty and not outputs["write"]:
        raise UsageError(f"the list {source} is empty: to make one, add --write FILE")
    models = {name: read_model(Path(name), optimization) for name in dict.fromkeys(model_files)}
    for name, model in models.items():
        description = f"the external data of {name}"
        check_outputs(outputs, {str(path): description for path in model.data_files})
    runtime = _get_common_runtime(models)
    if optimization and runtime is not Runtime.ONNXRUNTIME:
        raise UsageError(
            "--optimize and --as-ort are for .onnx models only, or --optimize for .ort"
        )
    file = None if is_literal else source
    operator_list = (
        make_empty_list(runtime) if is_empty else _parse_operator_list(text, runtime, file)
    )
    if list_output := outputs["write"]:
        requirements = [
            requirement for model in models.values() for requirement in model.required_operators
        ]
        minimal_text = format_minimal_list(operator_list, requirements)
        write_atomically(Path(list_output), minimal_text.encode())
        # Only the null device requests a new list. An empty file may be a truncated list.
        if get_file_identity(source) == get_file_identity(os.devnull):
            source, operator_list = (
                list_output,
                _parse_operator_list(minimal_text, runtime, list_output),
            )
    coverage = _build_report(source, operator_list, models, runtime, check_types)
    if json_output := outputs["json"]:
        write_atomically(Path(json_output), encode_coverage_report(coverage))
    if junit_output := outputs["junit"]:
        write_atomically(Path(junit_output), render_coverage_junit(coverage))
    if sarif_output := outputs["sarif"]:
        write_atomically(Path(sarif_output), render_coverage_sarif(coverage))
    return coverage


def _parse_operator_list(text: str, runtime: Runtime, file: str | None) -> OperatorList[Any]:
    try:
        return parse_operator_list(text, runtime)
    except ListError as error:
        location = f"{file}:{error.line}" if file else "the list"
        raise UsageError(f"{location}: {error.message}") from None


def _read_list(path: Path) -> str:
    """Read the list at `path`. A byte-order mark is kept, because it affects some builds."""
    data = read_bounded_file(path, MAX_LIST_BYTES, "list")
    try:
        text = TextIOWrapper(BytesIO(data), "utf-8").read()  # translates line endings
    except UnicodeDecodeError:
        advice = "name the list first, and save it as UTF-8"
        raise UsageError(f"{path} is not UTF-8 text: {advice}") from None
    if "\0" in text:
        raise UsageError(f"{path} is not a text file: it contains a NUL byte")
    return text


def _get_common_runtime(models: Mapping[str, ModelRequirements]) -> Runtime:
    model_by_runtime = {model.runtime: name for name, model in models.items()}
    if len(model_by_runtime) != 1:
        conflict = " and ".join(
            f"{name} is for {runtime}" for runtime, name in model_by_runtime.items()
        )
        raise UsageError(f"a list applies to one runtime, but {conflict or 'there is no model'}")
    return next(iter(model_by_runtime))


def _build_report(
    source: str,
    operator_list: OperatorList[Any],
    models: Mapping[str, ModelRequirements],
    runtime: Runtime,
    check_types: bool,
) -> CoverageReport:
    known_operators = {name for model in models.values() for name in model.known_operators}
    requirements = {name: model.required_operators for name, model in models.items()}
    comparison = compare_coverage(operator_list, requirements, check_types, known_operators)
    notes = [*operator_list.caveats, *(note for model in models.values() for note in model.notes)]
    return CoverageReport(
        covered=not comparison.gaps,
        runtime=runtime.value,
        source=source,
        models=list(models),
        needed=[
            NeededOperator(operator, model_names)
            for operator, model_names in comparison.models_by_operator.items()
        ],
        missing=[MissingOperator(*gap) for gap in comparison.gaps],
        unused=[
            UnusedEntry(entry.text, entry.line, comparison.suggestions.get(entry.name))
            for entry in comparison.unused_entries
        ],
        notes=list(dict.fromkeys(notes)),
    )
