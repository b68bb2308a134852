"""A report's results, arranged as rules by targets."""

from collections import defaultdict

from msgspec import Struct

from opconform.reports.model import Report, Result


class MatrixRow(Struct):
    title: str
    results: dict[str, Result]
    """Keyed by target name."""

    @property
    def is_faulty(self) -> bool:
        return any(result.is_faulty for result in self.results.values())

    @property
    def has_findings(self) -> bool:
        return any(result.is_failing or result.failures for result in self.results.values())


class SuiteMatrix(Struct):
    name: str
    rows: list[MatrixRow]

    @property
    def collapsible_rows(self) -> list[MatrixRow]:
        """The rules without findings, which share one row in a compact table."""
        return [row for row in self.rows if not row.has_findings]

    @property
    def collapsed_title(self) -> str:
        has_expanded_rows = any(row.has_findings for row in self.rows)
        return f"{self.name}.*, the rest" if has_expanded_rows else f"{self.name}.*"


def build_suite_matrices(report: Report) -> list[SuiteMatrix]:
    """Group the results of `report` by suite and rule.

    Rows follow the target with the most results, whose order is that of the rule registry.
    """
    rows: dict[str, dict[str, MatrixRow]] = defaultdict(dict)
    for results in sorted(map(report.get_results, report.targets), key=len, reverse=True):
        for result in results:
            row = rows[result.suite].setdefault(result.title, MatrixRow(result.title, {}))
            row.results[result.target] = result
    return [SuiteMatrix(name, list(suite_rows.values())) for name, suite_rows in rows.items()]
