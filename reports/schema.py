"""The JSON Schema of a report. `python -m opconform.reports.schema` prints it."""

import json

import msgspec

from opconform.reports.model import Report


def build_report_schema() -> str:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | msgspec.json.schema(Report), indent=1)


if __name__ == "__main__":
    print(build_report_schema())
