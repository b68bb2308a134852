"""The interpreter and the emulated device appear only to code that uses Triton."""

import subprocess
import sys

import pytest

KERNELS = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import torch, triton, triton.language as tl

assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (8, 0)
driver = triton.runtime.driver.active
COUNT = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
assert driver.utils.get_device_properties(0)["multiprocessor_count"] == COUNT
triton.set_allocator(lambda size, alignment, stream: torch.empty(size, device="cuda"))

@triton.jit
def double_kernel(x_ptr, out_ptr, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets) * 2 + tl.zeros([SIZE], tl.float32))

def double(x, size=4):
    assert x.is_cuda and x.device.type == "cuda"
    out = torch.empty(x.shape, dtype=x.dtype, device=torch.device("cuda", 0))
    with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.Stream()):
        double_kernel[(1,)](x, out, size)
    torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize()
    return out

class Double(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(ctx, x):
        return double(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, gradient):
        return double(gradient.contiguous())
"""
PLAIN = """
import torch

def describe_machine(x):
    return x.is_cuda, x.device.type, torch.cuda.is_available()

def create_like(x):
    return torch.empty(x.shape, device=x.device).fill_(1).to(x.dtype) + torch.zeros_like(x)
"""
SCRIPT = """
import sys, torch, plain
from opconform.adapters.torch.triton import session

original_empty = torch.empty
session.enable_interpreter()
with session.LaunchMonitor():
    assert "triton" not in sys.modules
if sys.argv[1] == "dynamo":
    import torch._dynamo
    assert "triton" in sys.modules
assert torch.empty is original_empty and not session.has_user_kernels()

import kernels
assert session.has_user_kernels()
x = torch.ones(4).cuda().to("cuda").requires_grad_()
with session.check_launches() as monitor:
    kernels.Double.apply(x).sum().backward()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        assert kernels.Double.apply(x.bfloat16()).dtype == torch.float32
assert x.grad.tolist() == [2] * 4 and monitor.launch_count == 3
with session.LaunchMonitor() as monitor:
    kernels.double(x, 8)
assert monitor.error.kind == "load"

assert plain.describe_machine(x) == (False, "cpu", False)
with session.emulate_cuda():
    assert plain.describe_machine(x) == (True, "cuda", True)
with torch.device("meta"):
    assert torch.empty(2).is_meta
if sys.argv[1] == "dynamo":
    from torch._dynamo import optimize
    with session.LaunchMonitor():
        assert optimize("eager", nopython=True)(plain.create_like)(x).tolist() == [1] * 4
    assert torch.jit.script(plain.create_like)(x).tolist() == [1] * 4
"""


@pytest.mark.parametrize("first_importer", ["user", "dynamo"])
def test_wrappers_that_expect_a_gpu(tmp_path, first_importer):
    for name, source in {"kernels": KERNELS, "plain": PLAIN, "script": SCRIPT}.items():
        (tmp_path / f"{name}.py").write_text(source)
    command = [sys.executable, str(tmp_path / "script.py"), first_importer]
    process = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    assert "leaked" not in process.stderr
