"""Exports the models in this directory, and has ExecuTorch's generator list their operators.

ExecuTorch's exporter needs packages that the tests do not:

    pip install --no-deps --target /tmp/exporter ruamel.yaml tabulate torchao
    PYTHONPATH=/tmp/exporter python tests/models/export.py
"""

import os
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.codegen.tools.gen_oplist import gen_oplist
from executorch.exir import to_edge, to_edge_transform_and_lower


class Perceptron(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)

    def forward(self, x):
        return torch.relu(self.layer(x)) + 1


class Branches(torch.nn.Module):
    """Control flow, arithmetic on a dynamic size, lists of tensors, and several dtypes."""

    def forward(self, x, rows):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        return torch.cat([y, x])[:, rows + rows].reshape(x.shape[0] * 4)


@torch.library.custom_op("zoo::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


class Custom(torch.nn.Module):
    """Once decomposed, the operator is an argument of a node and not its target."""

    def forward(self, x):
        y = x.clone()
        double_(y)
        return y


def export_module(module, *inputs, **options):
    return torch.export.export(module, inputs, **options)


def save_pt2(program, name):
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # it contains local file paths
    torch.export.save(program, f"{name}.pt2")


def save_pte(edge, name):
    Path(f"{name}.pte").write_bytes(edge.to_executorch().buffer)
    gen_oplist(Path(f"{name}.yaml"), model_file_path=f"{name}.pte")


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    torch.manual_seed(0)
    x = torch.ones(3, 4)
    sizes = {"x": {0: torch.export.Dim("batch", min=2, max=8)}, "rows": None}
    programs = {
        "perceptron": export_module(Perceptron(), x),
        "branches": export_module(Branches(), x, torch.tensor([0, 1]), dynamic_shapes=sizes),
    }
    for name, program in programs.items():
        save_pt2(program, name)
        save_pte(to_edge(program), name)
    save_pt2(export_module(Custom(), x).run_decompositions(), "custom")
    partitioners = [XnnpackPartitioner()]
    save_pte(
        to_edge_transform_and_lower(export_module(Perceptron(), x), None, partitioners), "delegated"
    )
