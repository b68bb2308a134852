"""Each kind of memory error is found in a faulty kernel, and not in its correct twin."""

import psutil
import pytest
import torch
import triton
import triton.language as tl

from opconform.adapters.torch.triton.session import (
    LaunchMonitor,
    check_launches,
    enable_interpreter,
)
from opconform.fuzz.workers import heartbeat

twins = pytest.mark.parametrize("is_faulty", [True, False])


@pytest.fixture(autouse=True)
def use_interpreter():
    enable_interpreter()


def find_error(kernel, grid, *arguments, corners=False):
    with LaunchMonitor(runs_corner_programs=corners) as monitor:
        kernel[grid](*arguments)
    return monitor.error


def assert_error(error, is_faulty, kind, source, description):
    if not is_faulty:
        assert error is None
        return
    assert (error.kind, error.file) == (kind, __file__)
    assert source in error.source
    assert description in error.description


@triton.jit
def load_block(pointer, offsets, limit):
    return tl.load(pointer + offsets, mask=offsets < limit)


@triton.jit
def copy_kernel(x_ptr, out_ptr, load_limit, store_limit, start):
    offsets = start + tl.arange(0, 16)
    tl.store(out_ptr + offsets, load_block(x_ptr, offsets, load_limit), mask=offsets < store_limit)


@twins
def test_load_past_the_end_names_the_nested_line_and_continues(is_faulty):
    x, out = torch.randn(2, 5), torch.zeros(10)
    error = find_error(copy_kernel, (1,), x, out, 14 if is_faulty else 10, 10, 0)
    description = "a load 4 elements past the end of x_ptr (float32[2, 5])"
    assert_error(error, is_faulty, "load", "return tl.load(", description)
    assert torch.equal(out, x.flatten())


def test_far_accesses_do_not_crash():
    error = find_error(copy_kernel, (1,), torch.ones(4), torch.ones(4), 4, 4, -(2**40))
    assert_error(error, True, "load", "tl.load", f"{2**40:,} elements before the start of x_ptr")


def test_pointer_is_judged_against_its_own_argument():
    memory = bytearray(64)
    x, out = (torch.frombuffer(memory, dtype=torch.int32, count=8, offset=at) for at in (0, 32))
    assert (
        "1 element past the end of x_ptr"
        in find_error(copy_kernel, (1,), x, out, 9, 8, 0).description
    )


@twins
def test_store_outside_a_view_unless_another_argument_covers_it(is_faulty):
    base = torch.zeros(16)
    error = find_error(copy_kernel, (1,), torch.ones(16) if is_faulty else base, base[::2], 8, 8, 0)
    assert_error(error, is_faulty, "store", "tl.store", "between the elements of out_ptr")
    assert not base[1::2].any()


@triton.jit
def histogram_kernel(index_ptr, out_ptr):
    tl.atomic_add(out_ptr + tl.load(index_ptr + tl.arange(0, 4)), 1)


@twins
def test_atomic_operation(is_faulty):
    indices, out = torch.tensor([0, 2, 2, 3 if is_faulty else 1]), torch.zeros(3)
    error = find_error(histogram_kernel, (2,), indices, out)
    assert_error(error, is_faulty, "store", "atomic_add", "1 element past the end of out_ptr")
    assert out[2] == 4


@triton.jit
def tile_kernel(x_ptr, out_ptr, rows, USES_DESCRIPTOR: tl.constexpr):
    if USES_DESCRIPTOR:
        tile = tl.make_tensor_descriptor(x_ptr, [rows, 4], [4, 1], [4, 4]).load([0, 0])
    else:
        pointer = tl.make_block_ptr(x_ptr, (rows, 4), (4, 1), (-4, 0), (4, 4), (1, 0))
        tile = tl.load(tl.advance(pointer, (4, 0)), boundary_check=(0,))
    tl.store(out_ptr + tl.arange(0, 4), tl.sum(tile, 0))


@twins
@pytest.mark.parametrize("uses_descriptor", [True, False])
def test_tiled_access(is_faulty, uses_descriptor):
    x, out = torch.randn(3, 4), torch.zeros(4)
    error = find_error(tile_kernel, (1,), x, out, 4 if is_faulty else 3, uses_descriptor)
    assert_error(error, is_faulty, "load", "tile = ", "4 elements past the end of x_ptr")
    torch.testing.assert_close(out, x.sum(0))


@triton.jit
def grouped_kernel(table_ptr, out_ptr, size):
    x_ptr = tl.load(table_ptr + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out_ptr + tl.program_id(0), tl.sum(load_block(x_ptr, tl.arange(0, 8), size)))


@twins
def test_pointers_from_a_table_of_addresses(is_faulty):
    groups, out = [torch.ones(5), torch.full((5,), 2.0)], torch.zeros(2)
    table = torch.tensor([group.data_ptr() for group in groups])
    error = find_error(grouped_kernel, (2,), table, out, 6 if is_faulty else 5)
    assert_error(error, is_faulty, "load", "tl.load", "past the end")
    assert out.tolist() == [5, 10]


def test_reinterpreted_tensor():
    x, out = torch.ones(4), torch.zeros(4, dtype=torch.int32)
    assert find_error(copy_kernel, (1,), triton.reinterpret(x, tl.int32), out, 4, 4, 0) is None
    assert torch.equal(out, x.view(torch.int32))


@triton.jit
def accumulate_kernel(total_ptr, size):
    offsets = tl.arange(0, 8)
    total = tl.load(total_ptr + offsets)
    tl.store(total_ptr + offsets, tl.where(offsets < size, total + 1, 0))


@twins
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_unwritten_memory_that_reaches_a_result(is_faulty, dtype):
    with LaunchMonitor() as monitor:
        total = torch.empty(8, dtype=dtype)
        total[:5] = 0
        accumulate_kernel[(1,)](total, 6 if is_faulty else 5)
    description = "unwritten memory at offset 5 of total_ptr"
    assert_error(monitor.error, is_faulty, "uninitialized", "total = tl.load", description)


@twins
def test_unwritten_memory_through_a_scratch_tensor(is_faulty):
    def copy_twice(out):
        source, scratch = out.new_empty(8), torch.empty_like(out)
        copy_kernel[(1,)](torch.ones(4, dtype=out.dtype), source, 4, 4, 0)
        copy_kernel[(1,)](source, scratch, 8, 8, 0)
        copy_kernel[(1,)](scratch, out, 5 if is_faulty else 4, 8, 0)

    with LaunchMonitor(poison=1) as monitor:
        copy_twice(torch.zeros(8, dtype=torch.bfloat16))
    assert_error(monitor.error, is_faulty, "uninitialized", "tl.load", "a store to out_ptr")


def test_unwritten_memory_as_an_address():
    with LaunchMonitor() as monitor:
        histogram_kernel[(1,)](torch.empty(4, dtype=torch.int32), torch.zeros(3))
    assert_error(monitor.error, True, "uninitialized", "tl.load", "the address or mask")


@triton.jit
def scatter_kernel(out_ptr, stride, scale):
    tl.store(out_ptr + tl.program_id(0) * stride, 7 + tl.program_id(0) * scale)


@pytest.mark.parametrize("stride, scale, is_faulty", [(0, 2, True), (0, 0, False), (1, 2, False)])
def test_conflicting_stores(stride, scale, is_faulty):
    error = find_error(scatter_kernel, (3,), torch.zeros(3), stride, scale)
    description = "program 0 and program 1 store different values to offset 0 of out_ptr"
    assert_error(error, is_faulty, "race", "tl.store", description)


@triton.jit
def shift_kernel(x_ptr, distance, is_used):
    index = tl.program_id(0) + 1
    neighbor = tl.load(x_ptr + index + distance)
    tl.store(x_ptr + index, tl.where(is_used, neighbor + 10, -1))


@twins
@pytest.mark.parametrize("distance", [-1, 1])
def test_load_of_what_an_earlier_or_later_program_stores(is_faulty, distance):
    error = find_error(shift_kernel, (3,), torch.arange(5), distance, is_faulty)
    assert_error(error, is_faulty, "race", "neighbor = ", "stores in the same launch")


@triton.jit
def increment_kernel(total_ptr, lock_ptr, LOCKS: tl.constexpr):
    if LOCKS:
        while tl.atomic_cas(lock_ptr, 0, 1) == 1:
            pass
    tl.store(total_ptr, tl.load(total_ptr) + 1)
    if LOCKS:
        tl.atomic_xchg(lock_ptr, 0)


@twins
def test_lock_orders_accesses(is_faulty):
    total, lock = torch.zeros(1), torch.zeros(1, dtype=torch.int32)
    error = find_error(increment_kernel, (4,), total, lock, not is_faulty)
    assert_error(error, is_faulty, "race", "tl.store", "total_ptr")
    assert total.item() == 4


@twins
def test_grid_limit(is_faulty):
    grid = (2, 65_536 if is_faulty else 65_535)
    error = find_error(scatter_kernel, grid, torch.zeros(2), 1, 0, corners=True)
    assert_error(error, is_faulty, "grid", "def scatter_kernel", "65,536 programs on axis 1")


@triton.jit
def persistent_kernel(x_ptr, out_ptr, row_count, stride, INDEX_TYPE: tl.constexpr):
    for row in tl.range(tl.program_id(0), row_count, tl.num_programs(0)):
        offsets = row.to(INDEX_TYPE) * stride + tl.arange(0, 4096)
        tl.store(out_ptr + offsets, tl.load(x_ptr + offsets))


@twins
@pytest.mark.parametrize("program_count", [8, 2**19 + 8])
def test_corner_programs_find_an_overflow_without_committing_memory(is_faulty, program_count):
    resident_bytes = psutil.Process().memory_info().rss
    with LaunchMonitor(runs_corner_programs=True) as monitor:
        x = torch.empty(2**19 + 8, 4096, dtype=torch.int8)
        index_type = tl.int32 if is_faulty else tl.int64
        persistent_kernel[(program_count,)](x, torch.empty_like(x), len(x), 4096, index_type)
    assert_error(monitor.error, is_faulty, "load", "tl.load", "wrapped around int32")
    assert psutil.Process().memory_info().rss - resident_bytes < 100 << 20


@triton.jit
def rewinding_kernel(x_ptr, size):
    for _ in range(size):
        x_ptr += 1
    tl.store(x_ptr - size, 1)


def test_skipped_code_is_no_evidence():
    assert find_error(rewinding_kernel, (1,), torch.zeros(100), 100, corners=True) is None
    indices = torch.full((4,), -1)
    assert find_error(scatter_kernel, (4,), indices, 1, 0, corners=True) is None
    assert indices.tolist() == [7, -1, -1, 7]
    assert find_error(histogram_kernel, (1,), indices, torch.zeros(8), corners=True) is None


def test_unread_elements():
    x, out, unused = torch.ones(2, 8), torch.zeros(10), torch.ones(3)
    monitor = LaunchMonitor()
    monitor.tracks_reads = True
    with monitor:
        copy_kernel[(1,)](x, out, 10, 10, 0)
    assert [monitor.count_unread_elements(item) for item in (x, out, unused)] == [6, 0, 0]


def test_check_launches_raises_with_the_line():
    with pytest.raises(AssertionError, match=r"test_triton_memory.py:\d+: in scatter_kernel"):  # noqa: SIM117
        with check_launches():
            scatter_kernel[(3,)](torch.zeros(2), 1, 0)
    with check_launches() as monitor:
        scatter_kernel[(2,)](torch.zeros(2), 1, 0)
    assert monitor.launch_count == 1


def test_slow_launch_restarts_the_timeout():
    call_count = heartbeat._heartbeat[heartbeat.CALL_COUNT]
    assert find_error(scatter_kernel, (10_000,), torch.zeros(10_000), 1, 0) is None
    assert heartbeat._heartbeat[heartbeat.CALL_COUNT] > call_count
