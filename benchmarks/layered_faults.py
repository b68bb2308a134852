"""Inject faults into a copy of an ONNX Runtime tree, and check that each is rebuilt and caught.

Usage: python benchmarks/layered_faults.py SOURCE
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import opconform
from opconform.adapters.onnxruntime.layers.source_tree import REGISTRY_SOURCE, locate_tree

COPIED_DIRECTORIES = ("include", "onnxruntime/core/common", "onnxruntime/core/graph")
FAULTS = {
    "inherits from opset 0": ("std::max(1, ", "std::max(0, "),
    "excludes the top opset": ("opset_version >= op_set_version", "opset_version > op_set_version"),
    "ignores the baseline": ("(new_version < version)", "(false)"),
    "accepts a schema above the top": ("(ver > ver_range_it", "(false && ver > ver_range_it"),
}


def check_fault(tree: Path) -> tuple[list[str], bool]:
    """Return the rules with a new failure on `tree`, and whether the first reproducer shows it."""
    options = [f"source={tree}"]
    report = opconform.run(
        "onnxruntime", rule=["opset.*"], option=options, baseline="builtin", cases=1000
    )
    failures = [
        (result.rule, failure)
        for result in report.results
        for failure in result.failures
        if not failure.known
    ]
    if not failures:
        return [], False
    reproducer = failures[0][1].repro
    (tree / "repro.cpp").write_text(reproducer)
    command = reproducer.splitlines()[1].removeprefix("// ")
    process = subprocess.run(command, shell=True, cwd=tree, capture_output=True, text=True)
    is_shown = process.returncode == 1 and "expected " in process.stdout
    return sorted({rule for rule, _ in failures}), is_shown


def main() -> int:
    source, has_missed = locate_tree(sys.argv[1]), False
    original = (source / REGISTRY_SOURCE).read_text()
    with tempfile.TemporaryDirectory() as directory:
        tree = Path(directory)
        for name in COPIED_DIRECTORIES:
            shutil.copytree(source / name, tree / name)
        for name, (old_text, new_text) in FAULTS.items():
            if old_text not in original:
                print(f"{name}: not injected, because the tree does not have `{old_text}`")
                continue
            (tree / REGISTRY_SOURCE).write_text(original.replace(old_text, new_text, 1))
            rule_ids, is_shown = check_fault(tree)
            outcome = f"caught by {', '.join(rule_ids)}" if rule_ids else "MISSED"
            print(f"{name}: {outcome}; reproducer {'fails' if is_shown else 'DOES NOT FAIL'}")
            has_missed |= not is_shown
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
