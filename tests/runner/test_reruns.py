"""A rerun replays the saved cases of unchanged operators, and searches the others in full."""

import os
from math import inf
from pathlib import Path

import pytest

import opconform
from opconform.adapters.operator_selection import ImportedModule, ImportSummary
from opconform.conformance.ops import task
from opconform.reports.model import REPLAYED_REASON
from opconform.runner.code_fingerprints import compute_fingerprints

OPERATORS = """
from pathlib import Path

import torch

FACTOR_FILE = Path(__file__).with_name("factor.txt")

def copy_tensor(x):
    return x.clone()

@torch.library.custom_op("rerun::first", mutates_args=())
def first(x: torch.Tensor) -> torch.Tensor:
    return copy_tensor(x)

@torch.library.custom_op("rerun::second", mutates_args=())
def second(x: torch.Tensor) -> torch.Tensor:
    return x * int(FACTOR_FILE.read_text())

@torch.library.custom_op("rerun::faulty", mutates_args=())
def faulty(x: torch.Tensor) -> torch.Tensor:
    return x.fill_(1).clone()

@torch.library.custom_op("rerun::caller", mutates_args=())
def caller(x: torch.Tensor) -> torch.Tensor:
    return torch.ops.rerun.second(x)

first.register_fake(lambda x: torch.empty_like(x))
"""
NAMES = ["rerun::first", "rerun::second", "rerun::faulty", "rerun::caller"]


@pytest.mark.usefixtures("use_temporary_directory")
def test_rerun_searches_only_what_has_changed(monkeypatch):
    def run_operators():
        """Return the operators that were replayed, and those that fail."""
        options = {"rule": ["ops.survives", "ops.schema"], "exclude": "caller"}
        results = opconform.check_operators("rerun_ops.py", corpus="corpus", **options).results
        assert all(result.cases for result in results)
        replayed = {result.subject for result in results if result.reason == REPLAYED_REASON}
        return replayed, {result.subject for result in results if result.failures}

    monkeypatch.setattr(task, "ACCEPTED_CALL_COUNT", 30)
    Path("rerun_ops.py").write_text(OPERATORS)
    Path("factor.txt").write_text("2")
    assert run_operators() == (set(), {"rerun::faulty"})
    Path("rerun_ops.py").write_text(
        OPERATORS.replace("return copy_tensor(x)", "return x.zero_() + 1")
    )
    Path("factor.txt").write_text("3")
    assert run_operators() == ({"rerun::faulty"}, {"rerun::first", "rerun::faulty"})
    (path,) = Path("corpus").glob("rerun.faulty*.run")
    path.write_text(path.read_text().replace('"failed"', '"passed"'))
    assert run_operators() == ({"rerun::first", "rerun::second"}, {"rerun::first", "rerun::faulty"})


@pytest.fixture
def read_fingerprints(tmp_path):
    module, library = tmp_path.resolve() / "rerun_ops.py", tmp_path / "kernels.so"
    module.write_text(OPERATORS)
    library.write_bytes(b"old")
    imported = ImportedModule(module.name, module.stem, str(module), frozenset(NAMES), True)
    imports = ImportSummary([imported], frozenset(NAMES), frozenset([str(module)]), {}, "torch")
    files = [str(module), str(library), "[heap]"]
    return lambda start_time=inf: compute_fingerprints(NAMES, imports, files, start_time)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("import torch\n", "import torch  # a comment\n\n", []),
        ("x.fill_(1)", "x.fill_(2)", ["rerun::faulty"]),
        ("torch.empty_like(x)", "x", ["rerun::first"]),
        ("x * int", "x + int", ["rerun::second", "rerun::caller"]),
        ("return x.clone()", "return x + 0", NAMES),
        ("factor.txt", "other.txt", NAMES),
    ],
)
def test_edit_changes_the_fingerprints_of_its_operators(
    read_fingerprints, tmp_path, old, new, expected
):
    before = read_fingerprints()
    (tmp_path / "rerun_ops.py").write_text(OPERATORS.replace(old, new))
    after = read_fingerprints()
    assert [name for name in NAMES if before[name] != after[name]] == expected


def test_rebuilt_library_changes_every_fingerprint(read_fingerprints, tmp_path):
    before = read_fingerprints()
    (tmp_path / "kernels.so").write_bytes(b"new")
    os.utime(tmp_path / "kernels.so", (2**32, 2**32))
    assert set(before.values()).isdisjoint(read_fingerprints().values())
    # The process may have loaded the earlier contents of a file that was written after its start.
    assert read_fingerprints(start_time=2**32 - 1) == {}
