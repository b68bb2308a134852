"""The imports of a Python reproducer."""

import sys

from opconform.adapters.numpy import runtime_api
from opconform.adapters.reproducer_source import build_python_reproducer


def list_header_lines(body):
    header = build_python_reproducer(body, runtime_api).partition("\n\n")[0]
    return header.splitlines()


def test_free_names_resolve_to_module_imports_and_then_to_the_standard_library():
    assert list_header_lines("print(np.zeros(1), math.pi)") == ["import math", "import numpy as np"]


def test_copied_definitions_get_their_imports():
    assert list_header_lines("wrap_dim(-1, 2)") == ["import numpy as np"]


def test_strings_and_variables_cause_no_import():
    body = "json = 'np.zeros os.environ'\ndef upper(copy): return copy.upper() + json.upper()"
    assert list_header_lines(body) == []


def test_a_local_variable_does_not_hide_a_module_from_other_scopes():
    assert list_header_lines("def identity(copy): return copy\ncopy.copy(1)") == ["import copy"]


def test_imports_of_the_body_are_hoisted_and_deduplicated():
    body = "count = 1\nfrom numpy import (\n    ones)\nimport math\nimport math\nones(math.pi)"
    assert build_python_reproducer(body, runtime_api) == (
        "import math\nfrom numpy import ones\n\ncount = 1\nones(math.pi)\n"
    )


def test_imports_of_user_modules_stay_after_the_statements_that_they_depend_on():
    body = "print('load')\nimport my_ops\nsys.path.insert(0, 'kernels')\nimport wave"
    assert build_python_reproducer(body, runtime_api) == f"import sys\n\n{body}\n"


def test_onnxruntime_telemetry_is_disabled_before_its_import(tmp_path):
    module = type(sys)("onnxruntime_calls")
    source = tmp_path / "onnxruntime_calls.py"
    source.write_text("import onnxruntime as ort\n")
    module.__file__ = str(source)
    assert build_python_reproducer("ort.get_device()", module).splitlines()[:3] == [
        "import os",
        "os.environ['ORT_DISABLE_TELEMETRY'] = '1'",
        "import onnxruntime as ort",
    ]
