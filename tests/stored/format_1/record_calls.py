"""Record calls with every kind of argument. Usage: python record_calls.py OUTPUT_FILE"""

import sys

import torch

import opconform

LIBRARY = torch.library.Library("format1_recorded", "FRAGMENT")
LIBRARY.define(
    "accept_arguments(Tensor x, Tensor[] others, Tensor? bias, int[] dims, float scale, "
    "Scalar offset, bool flag, str mode, ScalarType dtype, Device device, Layout layout, "
    "MemoryFormat memory_format) -> ()"
)
LIBRARY.impl("accept_arguments", lambda *arguments: None, "CPU")


def record_calls(output_file):
    matrix = torch.arange(6.0).reshape(2, 3)
    image = torch.ones(2, 2, 2, 2).contiguous(memory_format=torch.channels_last)
    large_vector = torch.arange(5000)
    leading_arguments = [
        (matrix, [], None, [0], 0.5, 1, True, "sum"),
        (matrix.T, [image, large_vector], torch.tensor(True), [-1, 2], float("inf"), 2j, False, ""),
        (torch.empty(0, 2), [], torch.tensor([float("nan"), -0.0]), [], -0.0, 1.5, False, "é"),
    ]
    options = torch.float16, torch.device("cpu"), torch.strided, torch.channels_last
    with opconform.recording(output_file):
        for arguments in leading_arguments:
            torch.ops.format1_recorded.accept_arguments(*arguments, *options)


if __name__ == "__main__":
    record_calls(sys.argv[1])
