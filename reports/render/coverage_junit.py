"""Coverage as JUnit XML: a suite for each model, and a test for each operator that it needs."""

from collections import defaultdict

from junitparser import Failure, JUnitXml, TestCase, TestSuite

from opconform.reports.coverage import CoverageReport
from opconform.reports.formatting import escape_line
from opconform.reports.render.junit_document import serialize_document


def render_coverage_junit(coverage: CoverageReport) -> bytes:
    reasons = defaultdict(list)
    for missing in coverage.missing:
        for model in missing.models:
            reasons[model, missing.operator].append(missing.reason)
    document = JUnitXml("opconform cover")
    for model in coverage.models:
        suite = TestSuite(escape_line(model))
        operators = [needed.operator for needed in coverage.needed if model in needed.models]
        cases = []
        # CI servers treat a report without any test as a failed job.
        for operator in operators or ["needs no operator"]:
            cases.append(TestCase(escape_line(operator), classname=escape_line(model)))
            if failure_reasons := reasons[model, operator]:
                cases[-1].result = [Failure(escape_line("; ".join(failure_reasons)), "missing")]
        suite.add_testcases(cases)
        document.add_testsuite(suite)
    return serialize_document(document)
