"""Serialization of JUnit XML that is valid under Jenkins xUnit's `junit-10.xsd`."""

from collections.abc import Sequence
from xml.etree import ElementTree

from junitparser import JUnitXml

from opconform.reports.formatting import escape_line


def serialize_document(document: JUnitXml, warnings: Sequence[str] = ()) -> bytes:
    """Serialize `document`, with `warnings` as the standard error of its first suite."""
    document.update_statistics()
    root = ElementTree.fromstring(document.tostring())
    # The schema allows `skipped` on <testsuite>, but not on <testsuites>.
    root.attrib.pop("skipped", None)
    if warnings:
        lines = [escape_line(f"Warning: {warning}") for warning in warnings]
        ElementTree.SubElement(root[0], "system-err").text = "\n".join(lines)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))
