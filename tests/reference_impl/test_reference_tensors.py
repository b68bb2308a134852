import struct
from contextlib import suppress
from itertools import permutations, product
from math import prod

import numpy as np
import pytest

from opconform.reference_impl import (
    DTYPES,
    AbortError,
    Checks,
    KernelContext,
    KernelTable,
    MutableTensor,
    RegistrationError,
    Tensor,
    TensorDialect,
    TensorError,
    extract_scalar,
    indexing,
    types,
    views,
)
from opconform.reference_impl.tensor.layout import compute_dense_strides, compute_extent

STORAGE = np.arange(400)


def iter_small_layouts(max_rank, sizes, strides):
    for rank in range(max_rank + 1):
        for shape, layout_strides in product(
            product(sizes, repeat=rank), product(strides, repeat=rank)
        ):
            yield Tensor(dtype="int64", sizes=shape, strides=layout_strides, offset=1)


def make_array(tensor):
    """Return a NumPy view of `tensor` in which each element equals its storage index."""
    byte_strides = [8 * stride for stride in tensor.strides]
    return np.ndarray(tensor.sizes, np.int64, STORAGE, 8 * tensor.offset, byte_strides)


def test_layout_arithmetic_matches_numpy():
    checks, count = Checks(), 0
    for tensor in iter_small_layouts(3, range(4), range(10)):
        array = make_array(tensor)
        count += 1
        assert bool(checks.is_contiguous(tensor)) == array.flags.c_contiguous, tensor
        assert compute_extent(tensor.sizes, tensor.strides) == array.max(initial=0), tensor
        storage_indices = [
            indexing.strided_index(tensor, coordinate) + 1
            for coordinate in product(*map(range, array.shape))
        ]
        assert storage_indices == array.ravel().tolist(), tensor
    assert count == 65_641


def test_index_arithmetic_matches_numpy():
    for rank in range(5):
        for shape in product(range(4), repeat=rank):
            tensor, array = Tensor(sizes=shape), np.empty(shape, np.int8)
            for index, coordinate in enumerate(np.ndindex(shape)):
                assert indexing.index_to_coordinate(tensor, index) == coordinate
                assert indexing.coordinate_to_index(tensor, coordinate) == index
            for dim in range(rank):
                assert indexing.leading_count(tensor, dim) == np.empty(shape[:dim]).size
                assert indexing.trailing_count(tensor, dim) == np.empty(shape[dim + 1 :]).size
            for order in permutations(range(rank)) if array.size else ():
                dense_array = np.empty([shape[dim] for dim in order], np.int8)
                assert (
                    compute_dense_strides(shape, order)
                    == dense_array.transpose(np.argsort(order)).strides
                )


def iter_view_requests(shape):
    """Yield (reference function, arguments, equivalent NumPy function) for views of `shape`."""
    rank = len(shape)
    for order in permutations(range(rank)):
        yield views.permute, order, lambda array, *order: array.transpose(order)
    for index in range(-4, 4) if rank else ():
        yield views.select, (-1, index), lambda array, _, index: array[..., index]
    for bounds in product((0, 1, -1), (0, 2, -1, 9), (1, 2)) if rank else ():
        yield views.slice_dim, (0, *bounds), lambda array, _, *bounds: array[slice(*bounds)]
    for sizes in [(2, *shape), tuple(3 if size == 1 else size for size in shape), (2,) * rank]:
        yield views.expand, sizes, lambda array, *sizes: np.broadcast_to(array, sizes)
    numel = prod(shape)
    factors = [size for size in range(1, numel + 1) if numel % size == 0] if numel else [0]
    for new_rank in 1, 2, 3:
        for sizes in product(factors, repeat=new_rank):
            if prod(sizes) == numel:
                yield views.reshape, sizes, lambda array, *sizes: array.reshape(sizes, copy=False)


def get_contents(array):
    return None if array is None else (array.shape, array.tolist())


def test_views_match_numpy():
    requests = {}
    for tensor in [
        *iter_small_layouts(2, range(5), range(9)),
        *iter_small_layouts(3, (1, 2), (0, 1, 2, 4)),
    ]:
        array = make_array(tensor)
        if tensor.sizes not in requests:
            requests[tensor.sizes] = list(iter_view_requests(tensor.sizes))
        for reference_view, arguments, numpy_view in requests[tensor.sizes]:
            actual = expected = None
            with suppress(TensorError):
                actual = make_array(reference_view(tensor, *arguments))
            with suppress(ValueError, IndexError):
                expected = numpy_view(array, *arguments)
            context = tensor, reference_view, arguments
            assert get_contents(actual) == get_contents(expected), context


@pytest.mark.parametrize(("name", "struct_format"), [("float16", "e"), ("float32", "f")])
def test_rounding_matches_ieee_754(name, struct_format):
    numbers = [0.1, 2049.0, 2051.0, 1e-7, 3e-8, -1e-45, 65503.9, 1e-300, 2049, 2051, -4099]
    for number in numbers:
        assert repr(DTYPES[name].round_to_nearest(number)) == repr(
            struct.unpack(struct_format, struct.pack(struct_format, number))[0]
        )


def test_float_limits_match_ml_dtypes():
    import ml_dtypes

    for dtype in DTYPES.values():
        if dtype.precision:
            info = ml_dtypes.finfo(dtype.name)
            actual = dtype.max_value, dtype.precision, dtype.min_exponent, dtype.itemsize
            assert actual == (float(info.max), info.nmant + 1, info.minexp + 1, info.bits // 8)


def test_failed_verdict_is_false_fails_the_kernel_and_aborts():
    verdict = Checks().same_shape(Tensor(sizes=(2, 3)), Tensor(sizes=(2, 3)), Tensor(sizes=(3, 2)))
    reason, context = "the sizes [2, 3] and [3, 2] differ", KernelContext()
    assert (bool(verdict), verdict.reason) == (False, reason)
    assert not verdict.or_fail(context, "NotSupported")
    assert context == KernelContext("NotSupported", reason)
    with pytest.raises(AbortError, match=r"sizes \[2, 3\] and"):
        verdict.or_abort()


def test_passed_verdict_leaves_the_context_unchanged():
    verdict, context = Checks().has_dim(Tensor(), -1), KernelContext()
    assert verdict and verdict.or_fail(context) and verdict.or_abort() is None
    assert context.error is None


def test_arithmetic_is_exact():
    assert Tensor(sizes=(65536,) * 4).numel == 2**64
    assert (
        extract_scalar(Tensor(dtype="int64", value=2**60 + 2**36 + 1), "float32") == 2**60 + 2**37
    )
    tensor = MutableTensor(
        Tensor(sizes=(4,), dynamism="bound"), None, Checks(TensorDialect(size_bits=32))
    )
    with pytest.raises(TensorError, match="more than the 4 elements"):
        tensor.resize((2**32 + 2,))


def test_copy_share_and_reset_data():
    source = MutableTensor(Tensor(dtype="int16", sizes=(2,)), np.arange(4, dtype=np.uint8))
    destination = MutableTensor(Tensor(), np.zeros(4, np.uint8))
    destination.copy_data(source)
    assert destination.data.tolist() == [0, 1, 2, 3] and destination.data is not source.data
    destination.share_data(source)
    assert destination.data is source.data
    destination.reset_data()
    with pytest.raises(TensorError, match="no buffer"):
        destination.copy_data(source)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "flaot32"}, "did you mean 'float32'"),
        ({"sizes": (2, -1)}, "negative"),
        ({"sizes": (2, 3), "strides": (1,)}, "2 sizes need 2 strides"),
        ({"sizes": (2, 3), "dim_order": (0, 0)}, "no strides follow"),
    ],
)
def test_invalid_tensor_is_rejected(fields, message):
    with pytest.raises(TensorError, match=message):
        Tensor(**fields)


def test_checks_reject_unknown_names_and_accept_sizes_as_a_list():
    checks, tensor = Checks(), Tensor(sizes=(2, 3))
    assert checks.has_sizes(tensor, [2, 3])
    for check in checks.can_cast, checks.has_dim_order, checks.has_dtype_class:
        with pytest.raises(TensorError, match="'float' is not the name of a"):
            check(tensor, "float")


def test_type_checks_report_the_actual_type():
    assert types.are_all_cpu_float(Tensor(), Tensor(), bias=None)
    assert (
        types.are_all_cpu_float(Tensor(), bias=Tensor("Meta")).reason
        == "expected CPU float32, not Meta float32"
    )
    assert types.is_generator_state([1, 2]).reason == "expected a tensor, not list"


def test_rejected_kernel_batch_leaves_the_table_empty():
    table = KernelTable(slots=2)
    with pytest.raises(RegistrationError, match="full"):
        table.register([(name, None, name) for name in ("a", "b", "c")])
    assert (len(table), table.find("a")) == (0, None)
