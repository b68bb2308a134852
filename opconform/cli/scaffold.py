"""`opconform init`: a working adapter, its test, its settings and a CI workflow."""

import textwrap
import tomllib
from collections.abc import Sequence
from pathlib import Path

import jinja2

from opconform.conformance.methods import get_contract_methods
from opconform.reports.errors import UsageError
from opconform.reports.files import write_atomically
from opconform.runner.settings_file import read_settings

_TEMPLATES = {
    "opconform_adapter.py": "adapter.py.jinja",
    "test_opconform.py": "test.py.jinja",
    ".github/workflows/opconform.yml": "workflow.yml.jinja",
    "pyproject.toml": "settings.toml.jinja",
}


def write_scaffold(directory: Path, suites: Sequence[str], requirement: str) -> list[Path]:
    """Write the project files into `directory`, and return their paths.

    No file is overwritten. The settings are appended to an existing pyproject.toml.
    """
    pyproject = directory / "pyproject.toml"
    for path in (directory / name for name in _TEMPLATES):
        if path.exists() and (path != pyproject or read_settings(path) is not None):
            conflict = "already has [tool.opconform]" if path == pyproject else "already exists"
            raise UsageError(f"{path} {conflict}, so nothing was written")
    loader = jinja2.FileSystemLoader(Path(__file__).parents[1] / "templates")
    environment = jinja2.Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    methods = {
        suite: textwrap.wrap(
            ", ".join(
                method.name for method in get_contract_methods().values() if method.suite == suite
            ),
            90,
        )
        for suite in suites
    }
    contents = {
        directory / name: environment.get_template(template).render(
            suites=suites, methods=methods, requirement=requirement
        )
        for name, template in _TEMPLATES.items()
    }
    if pyproject.exists():
        contents[pyproject] = _append_settings(pyproject, contents[pyproject])
    for path, text in contents.items():
        write_atomically(path, text.encode())
    return [*contents]


def _append_settings(pyproject: Path, settings: str) -> str:
    """Return the text of `pyproject` followed by `settings`, with the file's line endings."""
    original = pyproject.read_bytes().decode()
    combined = original + f"\n{settings}".replace("\n", "\r\n" if "\r\n" in original else "\n")
    try:
        tomllib.loads(combined.removeprefix("\ufeff"))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{pyproject} cannot take [tool.opconform] at its end, so nothing was written: {error}"
        ) from None
    return combined
