"""The errors of `-o source=DIR`. `make layered` runs the rules on a real tree."""

import pytest
from runner_helpers import invoke_cli

pytestmark = pytest.mark.usefixtures("use_temporary_directory")


def write_tree(root, first_source=""):
    """Write the files that identify a tree, and the first one that the shim includes."""
    files = {
        "onnxruntime/core/graph/schema_registry.cc": "",
        "include/onnxruntime/core/graph/schema_registry.h": "",
        "onnxruntime/core/common/logging/capture.cc": first_source,
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "-o source is empty"),
        ("missing", "there is no directory missing"),
        ("empty", "has no onnxruntime/core/graph/schema_registry.cc: name the root"),
        ("fork/onnxruntime", "try source={root}"),
    ],
)
def test_a_wrong_directory_is_a_usage_error(tmp_path, source, message):
    write_tree(tmp_path / "fork")
    (tmp_path / "empty").mkdir()
    outcome = invoke_cli("run", "onnxruntime", "-o", f"source={source}")
    assert outcome.exit_code == 2
    assert message.format(root=tmp_path.resolve() / "fork") in outcome.stderr


def test_a_missing_dependency_is_named_with_its_package(tmp_path):
    write_tree(tmp_path, '#include "onnx/defs/absent_header.h"\n')
    outcome = invoke_cli("run", "onnxruntime", "-o", "source=.", "--rule=opset.layering-agrees")
    assert outcome.exit_code == 2
    assert "absent_header.h" in outcome.stderr and "libonnx-dev" in outcome.stderr


def test_ops_does_not_ignore_a_source_tree(tmp_path):
    write_tree(tmp_path)
    outcome = invoke_cli("ops", "--runtime=onnxruntime", "-o", "source=.")
    assert outcome.exit_code == 2 and "-o source is for `opconform run`" in outcome.stderr
