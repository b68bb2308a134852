"""A report as JUnit XML: a suite for each target, and a test for each result."""

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from opconform.reports.discards import describe_discards
from opconform.reports.formatting import escape_line, format_status, format_target
from opconform.reports.model import Report, Result, TargetInfo
from opconform.reports.render.junit_document import serialize_document
from opconform.reports.render.terminal import describe_result, summarize_report


def render_junit(report: Report) -> bytes:
    document = JUnitXml("opconform")
    for target in report.targets:
        cases = [_build_test_case(result, target) for result in report.get_results(target)]
        document.append(_build_test_suite(format_target(target), cases))
    # A CI server sees only tests, so an incomplete run needs a failing test.
    if (
        report.interrupted
        or report.missing_shards
        or report.unchecked_targets
        or not report.results
    ):
        completion_case = TestCase("the run is complete", classname="opconform", time=0)
        completion_case.result = [Error(": ".join(summarize_report(report)), "incomplete")]
        document.append(_build_test_suite("opconform", [completion_case]))
    return serialize_document(document, report.warnings)


def _build_test_suite(name: str, cases: list[TestCase]) -> TestSuite:
    suite = TestSuite(name)
    suite.add_testcases(cases)
    return suite


def _build_test_case(result: Result, target: TargetInfo) -> TestCase:
    class_name = escape_line(f"{target.name}.{result.suite}")
    case = TestCase(escape_line(result.title), classname=class_name, time=round(result.seconds, 3))
    if result.is_failing:
        new_messages = [failure.message for failure in result.failures if not failure.known]
        message = new_messages[0] if result.status == "failed" and new_messages else result.reason
        if any(failure.intermittent and not failure.known for failure in result.failures[:1]):
            message = f"intermittent: {message}"
        outcome_type = Error if result.status == "error" else Failure
        outcome = outcome_type(escape_line(message[:400]), "lost" if result.lost else result.status)
        outcome.text = describe_result(result, target)
        case.result = [outcome]
    elif result.status != "passed":
        reasons = dict.fromkeys([result.reason, *(failure.reason for failure in result.failures)])
        label = format_status(result)
        if intermittent_count := sum(failure.intermittent for failure in result.failures):
            label += f" ({intermittent_count} intermittent)"
        message = ": ".join(filter(None, (label, " ".join(reasons).strip())))
        case.result = [Skipped(escape_line(message))]
    if discards := describe_discards(result):
        case.system_out = escape_line(discards)
    return case
