"""`cover` on a kernel library's `functions.yaml`, compared with ExecuTorch's code generator."""

import json
from itertools import product
from pathlib import Path

import executorch.codegen
import pytest
import yaml
from executorch.codegen.parse import LineLoader, parse_from_yaml
from models.pte_builder import PteTensor
from test_cover_executorch import FLOAT, INT, OPERATORS, PERCEPTRON, check_list, save_program

from opconform.cover import cover
from opconform.reports.errors import UsageError

pytestmark = pytest.mark.usefixtures("use_temporary_directory")
KERNELS = Path(next(iter(executorch.codegen.__path__))).with_name("kernels")
INT_MATRIX = PteTensor(3, (2, 2))
SPECIALIZED = """- func: my::f.out(Tensor a, Tensor b, int n, *, Tensor(a!) out) -> Tensor(a!)
  type_alias:
    T0: [Float, Double]
    T1: [Int, Float]
  dim_order_alias:
    D0: [0, 1]
    D1: [0]
  kernels:
    - arg_meta: {a: [T0, D0], b: [T1, D0], out: [T0, D0], result: [T0, D0]}
      kernel_name: my::f_matrix
    - arg_meta: {a: [T1, D1], b: [T1, D0], out: [T1, D0], result: [T1, D0]}
      kernel_name: my::f_vector
"""


def test_the_libraries_of_the_package_are_read():
    assert cover(str(KERNELS / "portable/functions.yaml"), [PERCEPTRON]).covered
    coverage = cover(str(KERNELS / "quantized/quantized.yaml"), [PERCEPTRON], sarif="out.sarif")
    assert [missing.operator for missing in coverage.missing] == OPERATORS
    (run,) = json.loads(Path("out.sarif").read_text())["runs"]
    levels = [result["level"] for result in run["results"]]
    assert levels == ["error"] * len(OPERATORS) + ["note"] * len(coverage.unused)


def test_a_call_is_covered_exactly_if_the_generator_registers_its_key():
    (entry,) = yaml.load(SPECIALIZED, LineLoader)
    registered_keys = {key.to_native_string() for key in parse_from_yaml(entry)}
    covered_count = 0
    for a, b, out in product(
        [INT_MATRIX, PteTensor(6, (2, 2)), PteTensor(7, (2, 2)), INT], repeat=3
    ):
        key = "v1/" + "|".join(
            f"{tensor.dtype};{','.join(map(str, range(len(tensor.sizes))))}"
            for tensor in (a, b, out, out)
        )
        is_covered = check_list(SPECIALIZED, save_program("my::f.out", [a, b, 1, out])).covered
        assert is_covered == (key in registered_keys), key
        covered_count += is_covered
    assert covered_count == 4


def test_write_adds_a_fallback_where_no_kernel_matches():
    model = save_program("my::f.out", [INT_MATRIX, 1, INT_MATRIX])
    (missing,) = check_list(SPECIALIZED, model, write="new").missing
    assert missing.reason.endswith("Int [0, 1], Int [0, 1], Int [0, 1]")
    assert check_list(SPECIALIZED, model, ignore_types=True).covered
    (entry,) = yaml.safe_load(Path("new").read_text())
    assert entry["kernels"][2:] == [{"arg_meta": None, "kernel_name": "my::f_out"}]
    assert cover("new", [model]).covered


def test_entry_without_kernels_covers_only_in_a_file_that_defines_none():
    model = save_program("aten::relu.out", [FLOAT, FLOAT])
    assert check_list("- op: relu.out", model).covered
    (missing,) = check_list(f"- op: relu.out\n{SPECIALIZED}", model, write="new").missing
    assert "line 1 has no `kernels`" in missing.reason and cover("new", [model]).covered


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Double", "Half", "3: ExecuTorch's generator has no dtype 'Half'"),
        ("D0: [0, 1]", "D0: [[0, 1]]", "6: a dim order alias is one list"),
        ("    T1: [Int, Float]\n", "", "8: `type_alias` does not define 'T1'"),
        ("[T1, D1]", "[T1]", "11: expected a type alias and a dim order alias"),
    ],
)
def test_what_the_generator_cannot_read_is_rejected(old, new, message):
    with pytest.raises(UsageError, match=f"list:{message}"):
        check_list(SPECIALIZED.replace(old, new), PERCEPTRON)
