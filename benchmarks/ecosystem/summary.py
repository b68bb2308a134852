"""Computes the benchmark's measures from reports and labels, and prints them."""

from statistics import median
from typing import NamedTuple

from failure_labels import Label, find_label

from opconform.conformance.ops.input_search import VALID
from opconform.reports.model import INPUT_SEARCH_RULE_ID, VALIDATION_RULE_ID, Failure, Result


class LabelledFailure(NamedTuple):
    library_name: str
    result: Result
    failure: Failure
    label: Label | None


class Measurement(NamedTuple):
    valid_call_counts: dict[str, int]
    """For each operator with a CPU kernel."""
    failures: list[LabelledFailure]
    seconds: float


def measure_report(library_name, report, labels):
    valid_call_counts = {
        result.subject: result.reached.get(VALID, 0)
        for result in report.results
        if result.rule == INPUT_SEARCH_RULE_ID and result.status != "unsupported"
    }
    failures = [
        LabelledFailure(library_name, result, failure, find_label(labels, result, failure))
        for result in report.results
        for failure in result.failures
    ]
    return Measurement(valid_call_counts, failures, report.seconds)


def combine_measurements(measurements):
    return Measurement(
        {name: count for part in measurements for name, count in part.valid_call_counts.items()},
        [failure for part in measurements for failure in part.failures],
        sum(part.seconds for part in measurements),
    )


def compute_measures(measurement, min_call_count):
    """Return the text of each measure by its title. An unlabelled failure is not counted real."""
    counts, failures = measurement.valid_call_counts.values(), measurement.failures
    outside = [item for item in failures if item.result.rule != VALIDATION_RULE_ID]
    labelled = [item for item in failures if item.label]
    real = [item for item in outside if item.label and item.label.verdict == "valid"]
    line_counts = [len(item.failure.repro.splitlines()) for item in failures if item.failure.repro]
    exercised_count = sum(count >= min_call_count for count in counts)
    return {
        "operators with a CPU kernel": len(counts),
        f"with {min_call_count} valid calls": _format_share(exercised_count, len(counts)),
        "failures outside `ops.validation`": len(outside),
        "of those, real on a valid call": _format_share(len(real), len(outside)),
        "failures of `ops.validation`": len(failures) - len(outside),
        "failures for each root cause": _format_failures_per_cause(labelled),
        "the same, outside `ops.validation`": _format_failures_per_cause(
            [item for item in outside if item.label]
        ),
        "distinct real faults on valid calls": _count_causes(real),
        "unlabelled failures": len(failures) - len(labelled),
        "median lines of a reproducer": f"{median(line_counts):g}" if line_counts else "-",
        "maximum lines of a reproducer": max(line_counts, default="-"),
        "seconds, over all workers": f"{measurement.seconds:,.0f}",
    }


def _count_causes(failures):
    return len({(item.library_name, item.label.cause) for item in failures})


def _format_failures_per_cause(failures):
    return f"{len(failures) / _count_causes(failures):.2f}" if failures else "-"


def _format_share(count, total):
    return f"{count} ({count / total:.1%})" if total else "-"


def print_table(measurements, min_call_count):
    """Print a Markdown table with a column for each library in `measurements`, and their total."""
    measurements = {**measurements, "total": combine_measurements(measurements.values())}
    columns = [
        compute_measures(measurement, min_call_count) for measurement in measurements.values()
    ]
    print(f"| | {' | '.join(measurements)} |")
    print("|---" * (len(columns) + 1) + "|")
    for title in columns[0]:
        print(f"| {title} | {' | '.join(str(column[title]) for column in columns)} |")


def print_details(measurement, min_call_count):
    """Print the operators with too few valid calls, and the failures without a label."""
    for operator, count in measurement.valid_call_counts.items():
        if count < min_call_count:
            print(f"{operator}: {count} valid calls")
    for _, result, failure, label in measurement.failures:
        if not label:
            print(f"{result.subject}: no label for {result.rule}, what = {failure.what!r}")
