"""Interpreted kernels compute what they would on a GPU, or else are unsupported."""

import pytest
import torch
import triton
import triton.language as tl
from triton.compiler.errors import CompilationError
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import fast_expf
from triton.tools.tensor_descriptor import TensorDescriptor

from opconform.adapters.torch.triton.session import (
    LaunchMonitor,
    UnsupportedKernelError,
    check_launches,
    enable_interpreter,
)

TWO = tl.constexpr(2)


@pytest.fixture(autouse=True)
def use_interpreter():
    enable_interpreter()
    torch.manual_seed(0)


@triton.jit
def apply_kernel(x_ptr, out_ptr, FUNCTION: tl.constexpr, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(out_ptr + offsets, FUNCTION(tl.load(x_ptr + offsets)))


def apply_function(function, x, dtype=None):
    out = torch.zeros_like(x, dtype=dtype)
    with check_launches():
        apply_kernel[(1,)](x, out, triton.jit(function), len(x))
    return out


@triton.jit
def compose_affine(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def choose_larger(left, right):
    if left > right:
        return left
    return right


def call_libdevice(x):
    return libdevice.tanh(x) + fast_expf(x) + tl.extra.cuda.libdevice.pow(x, 2.0) + tl.erf(x)


def round_with_libdevice(x):
    return libdevice.round(x) + libdevice.isnan(x) + libdevice.div_rn(x, 2.0)


def scan_recurrence(x):
    return tl.associative_scan((x, x), 1, compose_affine)[1]


def compute_recurrence(x):
    columns = [x[:, 0]]
    for column in x.T[1:]:
        columns.append(columns[-1] * column + column)
    return torch.stack(columns, 1)


def reduce_with_branch(x):
    return tl.reduce(x, 1, choose_larger, keep_dims=True) + x.argmin(0)


def sort_and_gather(x):
    return tl.gather(tl.sort(x), tl.full(x.shape, 3, tl.int32), 1) + x.cumsum(0, reverse=True)


def rearrange_block(x):
    even, odd = x.reshape([16, 16 // TWO, TWO]).split()
    return tl.join(odd, even).reshape(x.shape).T


def combine_conditions(x):
    is_selected = x > 0 and not x > 1
    return tl.where(is_selected or -2 < x < -1, min(x, 0.5), tl.clamp(x, -0.5, 2))


def run_float_assembly(x):
    return tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.f32 p, $1, 0.; @p mov.f32 $0, $1; @!p ex2.approx.f32 $0, $1; }",
        "=r,r",
        [x],
        tl.float32,
        True,
        1,
    )


@pytest.mark.parametrize(
    "function, reference",
    [
        (call_libdevice, lambda x: x.tanh() + x.exp() + x * x + x.erf()),
        (round_with_libdevice, lambda x: x.round() + x / 2),
        (scan_recurrence, compute_recurrence),
        (reduce_with_branch, lambda x: x.amax(1, keepdim=True) + x.argmin(0)),
        (sort_and_gather, lambda x: x.sort().values[:, 3:4] + x.flip(0).cumsum(0).flip(0)),
        (rearrange_block, lambda x: x.view(16, 8, 2).flip(2).reshape(16, 16).T),
        (
            combine_conditions,
            lambda x: torch.where(
                (x > 0) & (x <= 1) | (x > -2) & (x < -1), x.clamp(max=0.5), x.clamp(-0.5, 2)
            ),
        ),
        (run_float_assembly, lambda x: torch.where(x > 0, x, x.exp2())),
    ],
)
def test_results_match_pytorch(function, reference):
    x = torch.randn(16, 16)
    torch.testing.assert_close(apply_function(function, x), reference(x))


def return_block(x):
    return x


def multiply_and_add(x):
    return x * x + x


def multiply_blocks(x):
    return tl.dot(x, x) + tl.sum(x.to(tl.float32), 0)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_narrow_floats_round_to_nearest_even(dtype):
    x = torch.arange(-512, 512).view(32, 32) / 8 + torch.randn(32).round() / 64
    assert torch.equal(apply_function(return_block, x, dtype).float(), x.to(dtype).float())
    narrow = torch.randn(32, 32).to(dtype)
    expected = narrow.float() @ narrow.float() + narrow.float().sum(0)
    torch.testing.assert_close(apply_function(multiply_blocks, narrow, torch.float32), expected)
    if dtype.itemsize == 2:
        assert torch.equal(apply_function(multiply_and_add, narrow), narrow * narrow + narrow)


def test_conversions_saturate():
    x = torch.tensor([[1e20, -1e20], [-2.7, 2.7]])
    assert apply_function(return_block, x, torch.int32).tolist() == [[2**31 - 1, -(2**31)], [-2, 2]]
    assert apply_function(return_block, x, torch.float8_e4m3fn)[0].tolist() == [448, -448]


def divide_and_shift(x):
    return x // 2 * 1000 + x % 2 * 100 + (x >> 1) + (x.to(tl.uint32) >> 31).to(tl.int32) * 10


def test_integer_operators_follow_c():
    x = torch.tensor([[-7, 7], [0, -8]], dtype=torch.int32)
    assert apply_function(divide_and_shift, x).tolist() == [[-3094, 3103], [0, -3994]]


@triton.jit
def scalar_kernel(out_ptr, small, large, wide: tl.int64, fraction, flag):
    tl.store(out_ptr, small * 4)
    tl.store(out_ptr + 1, large * 4)
    tl.store(out_ptr + 2, wide * 4)
    tl.store(out_ptr + 3, fraction.to(tl.int32, bitcast=True) + flag.to(tl.int32))
    for index in range(small, small + 1):
        tl.store(out_ptr + 4, index * 2)


def test_scalar_arguments_have_the_types_of_a_gpu():
    out = torch.zeros(5, dtype=torch.int64)
    with check_launches():
        scalar_kernel[(1,)](out, 2**30, 2**31, 2**30, 1.0, True)
    assert out.tolist() == [0, 2**33, 2**32, 0x3F800001, -(2**31)]


@triton.jit
def random_kernel(descriptor, largest_ptr, seed):
    values = tl.rand(seed, tl.arange(0, 256))
    descriptor.store([0], values)
    tl.atomic_max(largest_ptr + tl.zeros([256], tl.int32), -values)


def test_random_numbers_host_descriptors_and_float_atomics():
    out, largest = torch.zeros(200), torch.tensor(-9.0)
    with check_launches():
        random_kernel[(1,)](TensorDescriptor.from_tensor(out, [256]), largest, 5)
    assert 0.4 < out.mean() < 0.6 and len(out.unique()) == 200
    assert -out.min() <= largest <= 0


def create_odd_range(x):
    return x + tl.sum(tl.arange(0, 3))


def create_huge_block(x):
    return x + tl.sum(tl.arange(0, 2048)[:, None] + tl.arange(0, 1024))


def fail_static_assertion(x):
    tl.static_assert(x.dtype == tl.float16)
    return x


def change_carried_type(x):
    for _ in range(2):
        x += x.to(tl.float64)
    return x


@pytest.mark.parametrize(
    "function", [create_odd_range, create_huge_block, fail_static_assertion, change_carried_type]
)
def test_what_the_compiler_rejects_is_an_ordinary_exception(function):
    x = torch.ones(2, 2)
    with LaunchMonitor() as monitor, pytest.raises(CompilationError, match=r"^Triton rejects"):
        apply_kernel[(1,)](x, x, triton.jit(function), 4)
    assert (monitor.unsupported_reason, monitor.error) == ("", None)


def run_integer_assembly(x):
    return tl.inline_asm_elementwise("brev.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1)


@triton.jit
def swap_pair(first, second):
    return second, first


def map_pairs(x):
    return tl.map_elementwise(swap_pair, x, pack=2)[0]


@pytest.mark.parametrize("function", [run_integer_assembly, map_pairs])
def test_limits_of_the_interpreter_are_unsupported(function):
    x = torch.ones(2, 2, dtype=torch.int32)
    with LaunchMonitor() as monitor, pytest.raises(UnsupportedKernelError):
        apply_kernel[(1,)](x, x, triton.jit(function), 2)
    assert "cannot run apply_kernel" in monitor.unsupported_reason


@triton.jit
def barrier_kernel(count_ptr):
    tl.atomic_add(count_ptr, 1)
    while tl.load(count_ptr, volatile=True) < tl.num_programs(0):
        pass


def test_grid_barrier_is_unsupported():
    with pytest.raises(UnsupportedKernelError, match="waits"):
        barrier_kernel[(2,)](torch.zeros(1, dtype=torch.int32))


def test_each_autotune_config_is_launched():
    hooked_blocks = []

    def record_block(arguments):
        hooked_blocks.append(arguments["BLOCK"])

    @triton.autotune(
        [
            triton.Config({"BLOCK": block}, num_warps=warp_count, pre_hook=record_block)
            for block in (2, 4, 8, 16, 32)
            for warp_count in (2, 4)
        ],
        key=["size"],
        prune_configs_by={"early_config_prune": lambda configs, *args, **kwargs: configs[2:]},
        restore_value=["out_ptr"],
    )
    @triton.heuristics({"HALF": lambda arguments: arguments["BLOCK"] // 2})
    @triton.jit
    def tuned_kernel(out_ptr, size, BLOCK: tl.constexpr, HALF: tl.constexpr):
        tl.static_assert(BLOCK < 32)
        tl.store(out_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), HALF)

    outcomes = []
    for config_index in range(5):
        out = torch.zeros(8)
        with LaunchMonitor(config_index) as monitor:
            tuned_kernel[lambda meta: (triton.cdiv(8, meta["BLOCK"]),)](out, 8)
        outcomes.append((out[-1].item(), monitor.error is not None))
        assert monitor.config_count == 4
    assert outcomes == [(2, False), (4, False), (8, True), (2, False), (2, False)]
    assert hooked_blocks == [4, 8, 16, 32, 4, 4]
