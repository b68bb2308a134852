"""`cover` on `.pt2` graphs that call something other than a dispatcher operator."""

import json
import zipfile

import pytest
import torch
import torch._export.verifier
import torch.fx.experimental.symbolic_shapes

from opconform.cover import cover
from opconform.reports.errors import UsageError


def call_without_grad(x):
    with torch.no_grad(), torch.autocast("cpu"):
        return x.sin()


def save_targets(path, targets):
    nodes = [{"target": target, "inputs": []} for target in targets]
    with zipfile.ZipFile(path, "w") as archive:
        graph = {"graph_module": {"graph": {"nodes": nodes}}}
        archive.writestr("model/models/model.json", json.dumps(graph))
    return str(path)


def test_transforms_need_only_the_operators_that_they_call(tmp_path):
    class Transforms(torch.nn.Module):
        def forward(self, x):
            tangent = torch.func.jvp(torch.tan, (x,), (x,))[1]
            return torch.vmap(torch.cos)(x), tangent, call_without_grad(x)

    torch.export.save(torch.export.export(Transforms(), (torch.ones(2, 3),)), tmp_path / "m.pt2")
    expected = ["aten::_make_dual", "aten::_unpack_dual", "aten::cos", "aten::sin", "aten::tan"]
    coverage = cover(";".join(expected), [str(tmp_path / "m.pt2")])
    assert coverage.covered and not coverage.unused and len(coverage.notes) == 1


def test_the_functions_that_the_verifier_allows_need_no_entry(tmp_path):
    functions = [
        *torch._export.verifier.Verifier().allowed_builtin_ops(),
        *(getattr(torch, f"sym_{name}") for name in ("int", "ite", "max", "sqrt", "sum")),
        torch.autograd.grad_mode.set_grad_enabled,
        torch._C._set_grad_enabled,
        torch.amp.autocast_mode._enter_autocast,
        torch.fx.experimental.symbolic_shapes.cast_symbool_to_symint_guardless,
    ]
    targets = [f"{function.__module__}.{function.__name__}" for function in functions]
    coverage = cover("a::b", [save_targets(tmp_path / "m.pt2", targets)])
    assert coverage.needed == [] and len(coverage.notes) == 1


@pytest.mark.parametrize(
    "target",
    [
        "torch.export.custom_ops._call_custom_autograd_function_in_pre_dispatch",
        "torch.ops.higher_order.call_torchbind",
        "#extension:operator",
    ],
)
def test_code_outside_the_graph_is_named_in_a_note(target, tmp_path):
    coverage = cover("a::b", [save_targets(tmp_path / "m.pt2", [target])])
    assert f"is not checked: {target}" in coverage.notes[-1]


def test_an_operator_without_its_overload_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="not a PyTorch operator"):
        cover("a::b", [save_targets(tmp_path / "m.pt2", ["torch.ops.aten.add"])])
