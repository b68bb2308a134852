import sys

import pytest
from cpp_reproducers import run_cpp_reproducer
from paths import ROOT

from opconform.adapters.executorch.package import Package
from opconform.adapters.executorch.reproducers import write_reproducer
from opconform.adapters.executorch.target import ExecuTorchTarget
from opconform.adapters.releases import get_installed_version, strip_build_tag
from opconform.adapters.targets import BUILT_IN_TARGETS, ResolvedTarget
from opconform.cli import targets
from opconform.conformance.call_checks import expand_to_call_checks
from opconform.fuzz.cases import IndexedCases
from opconform.reports.errors import UsageError
from opconform.runner.rule_registry import get_target_rules

EXECUTORCH_RANGE = BUILT_IN_TARGETS["executorch"].releases
RELEASE_RANGES = {
    name: target.releases for name, target in BUILT_IN_TARGETS.items() if target.releases
}


def create_old_style_package(directory, version):
    """Link the installed package into `directory` as `version`, and return its `root` option.

    The runtime library substitutes for the Python bindings, as in a wheel older than 1.5.
    """
    installed_root = Package.locate(None).root
    bindings = directory / "extension/pybindings"
    bindings.mkdir(parents=True)
    (directory / "include").symlink_to(installed_root / "include")
    for library in installed_root.glob("lib/libexecutorch.so*"):
        (bindings / library.name).symlink_to(library)
    (bindings / "_portable_lib.so").symlink_to(library)
    (directory / "version.py").write_text(f'__version__ = "{version}"\n')
    return f"root={directory}"


@pytest.mark.parametrize(
    ("version", "expected_warning"),
    [
        ("0.5.0+cpu", None),
        ("1.6.9+cu128", None),
        ("1.10.0", "is newer than any tested release"),
        ("0.4.0a0", "is not an official release"),
        ("1.7.0.dev20270101+cpu", "is not an official release"),
        ("1.6.0+acme.1", "is not an official release"),
        ("0.1.0+acme", "is not an official release"),
        ("trunk", "is not an official release"),
    ],
)
def test_a_version_is_accepted_with_the_expected_warning(version, expected_warning):
    version = strip_build_tag(version)
    EXECUTORCH_RANGE.require_supported("executorch", version)
    warning = EXECUTORCH_RANGE.get_version_warning("executorch", version)
    if expected_warning:
        assert expected_warning in warning
    else:
        assert warning is None


def format_serve_target(option):
    return f"exec:{sys.executable} -m opconform serve executorch -o {option}"


def test_an_old_release_is_rejected_in_one_line_through_serve(cli, tmp_path):
    process = cli(
        "run", format_serve_target(create_old_style_package(tmp_path / "old", "0.4.0+cpu"))
    )
    assert (process.exit_code, process.stdout, process.stderr.count("\n")) == (2, "", 1)
    assert f"executorch 0.4.0 is too old: its adapter supports {EXECUTORCH_RANGE}" in process.stderr


def test_a_served_fork_with_only_bindings_runs_with_a_warning(check, tmp_path):
    target = format_serve_target(create_old_style_package(tmp_path / "fork", "0.1.0+acme"))
    rule = "--rule", "tensor.assert-dim-is-valid", "--cases", 20
    process = check(target, *rule, OPCONFORM_CACHE=str(tmp_path / "cache"))
    assert (
        process.exit_code == 0
        and "executorch 0.1.0+acme is not an official release" in process.stdout
    )


def test_a_reproducer_builds_its_own_stub_libraries(tmp_path):
    create_old_style_package(tmp_path / "old", "1.4.1")
    rule = get_target_rules()["tensor.assert-dim-is-valid"]
    check = rule.build_check(IndexedCases(rule.cases, 0, rule.id).get_case(0), ExecuTorchTarget)
    reproducer = write_reproducer(
        expand_to_call_checks([check], ExecuTorchTarget),
        Package.locate(str(tmp_path / "old")),
        False,
    )
    assert run_cpp_reproducer(reproducer, tmp_path / "repro").returncode == 0


def test_the_version_of_an_installed_runtime_comes_from_its_distribution(tmp_path, monkeypatch):
    dist_info = tmp_path / "torch-2.1.0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: torch\nVersion: 2.1.0+cu121\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r"torch 2\.1\.0 is too old"):
        ResolvedTarget.from_spec("torch")
    assert get_installed_version("yaml") == get_installed_version("PyYAML") != ""


def test_targets_and_the_docs_show_each_range(capsys):
    page = (ROOT / "docs/releases.md").read_text()
    targets.callback(installed=False)
    rows = {line.partition(" ")[0]: line for line in capsys.readouterr().out.splitlines()}
    for name, release_range in RELEASE_RANGES.items():
        assert f"supports {release_range}" in rows[name]
        assert f"| `{name}` | {release_range} |" in page
