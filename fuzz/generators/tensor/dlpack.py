"""Generators for the DLPack rules. Each varies one aspect, so that a fault fails few rules."""

from msgspec.structs import replace

from opconform.fuzz.generators.tensor.dlpack_cases import DataType, DLPackCase, Offer
from opconform.fuzz.source import Source
from opconform.reference_impl.tensor.dlpack import DTYPE_CODES
from opconform.reference_impl.tensor.dlpack_abi import (
    CPU_DEVICE,
    IS_COPIED,
    READ_ONLY,
    get_itemsize,
)
from opconform.reference_impl.tensor.layout import Ints, compute_dense_strides, get_default_order

_COMMON_DTYPES = tuple(DTYPE_CODES[name] for name in ("float32", "int32", "uint8", "int16"))
_FLOAT8_DTYPES = tuple((code, 8, 1) for code in range(7, 15))
_SCALAR_DTYPES = tuple(dict.fromkeys((*_COMMON_DTYPES, *DTYPE_CODES.values(), *_FLOAT8_DTYPES)))
_READABLE_DTYPES = tuple(dtype for dtype in _SCALAR_DTYPES if dtype[0] in (0, 1, 2, 6))
# Float6, float4, a pair of float4, complex bfloat16, an opaque handle, and unassigned codes.
_RARE_DTYPES = ((15, 6, 1), (16, 6, 1), (17, 4, 1), (17, 4, 2), (18, 32, 1), (3, 64, 1))
_UNKNOWN_DTYPES = ((64, 32, 1), (255, 8, 1))
_WIDTHS = (8, 16, 24, 32, 64, 128)
_VERSIONS = ((1, 0), (1, 1), (1, 0), None)
_MAX_VERSIONS = (None, (1, 0), (1, 3), (2, 0), (0, 8))
# OpenCL, Vulkan, VPI, WebGPU and Hexagon, and unassigned types, two of which truncate to the CPU's.
# A host may have a CUDA, ROCm or Metal device, whose runtime would dereference the pointer.
_FOREIGN_DEVICE_TYPES = (7, 4, 9, 15, 16, 99, 2**8 + 1, 2**16 + 1)


def _generate_sizes(source: Source) -> Ints:
    return tuple([source.integer(1, 4) for _ in range(source.integer(1, 3))])


def _generate_offer(source: Source, sizes: Ints | None = None) -> Offer:
    """Return a contiguous tensor of a common dtype."""
    sizes = _generate_sizes(source) if sizes is None else sizes
    return Offer(sizes, None, source.choice(_COMMON_DTYPES), source.choice(_VERSIONS))


def _generate_strides(source: Source, sizes: Ints) -> list[int]:
    """Return the positive strides of a permuted slice of a dense tensor."""
    strides, stride = [0] * len(sizes), 1
    for dim in reversed(source.shuffled(range(len(sizes)))):
        if source.chance(0.3):
            stride *= source.integer(2, 3)
        strides[dim] = stride
        stride *= sizes[dim]
    return strides


def _replace_strides(offer: Offer, strides: list[int]) -> Offer:
    row_major_strides = compute_dense_strides(offer.sizes, get_default_order(len(offer.sizes)))
    return offer if tuple(strides) == row_major_strides else replace(offer, strides=tuple(strides))


def _generate_strided_offer(source: Source) -> Offer:
    offer = _generate_offer(source)
    return _replace_strides(offer, _generate_strides(source, offer.sizes))


def generate_plain_case(source: Source) -> DLPackCase:
    return DLPackCase(_generate_offer(source))


def generate_sizes_case(source: Source) -> DLPackCase:
    sizes = _generate_sizes(source)
    if source.chance(0.1):
        sizes = (*sizes[:1], source.choice((127, 256, 1000)))
    elif source.chance(0.3):
        sizes = (1,) * source.choice((1, 2, 3, 6, 8, 15, 31, 63, 64, 255)) + sizes
    return DLPackCase(_generate_offer(source, sizes))


def generate_strided_case(source: Source) -> DLPackCase:
    offer = _generate_offer(source)
    strides = _generate_strides(source, offer.sizes)
    for dim, size in enumerate(offer.sizes):
        if size == 1 and source.chance(0.5):
            strides[dim] = source.choice((0, 1, 7, 2**31, 2**40))
    return DLPackCase(_replace_strides(offer, strides))


def generate_overlapping_case(source: Source) -> DLPackCase:
    offer = _generate_offer(source, (source.integer(2, 4), *_generate_sizes(source)[1:]))
    strides = [source.integer(0, 2) for _ in offer.sizes]
    if len(strides) == 1:
        strides = [0]
    return DLPackCase(_replace_strides(offer, strides))


def generate_reversed_case(source: Source) -> DLPackCase:
    offer = _generate_offer(source)
    strides = [
        -stride if source.chance(0.3) else stride
        for stride in _generate_strides(source, offer.sizes)
    ]
    dim = source.integer(0, len(strides) - 1)
    strides[dim] = -abs(strides[dim])
    return DLPackCase(_replace_strides(offer, strides))


def generate_null_strides_case(source: Source) -> DLPackCase:
    return DLPackCase(replace(_generate_offer(source), has_strides=False))


def generate_offset_case(source: Source) -> DLPackCase:
    offer = _generate_strided_offer(source) if source.chance(0.2) else _generate_offer(source)
    misalignment = source.integer(1, 7) if source.chance(0.3) else 0
    element_offset = source.choice((0, 1, 3) if misalignment else (1, 2, 3, 64, 256, 1000))
    byte_offset = element_offset * get_itemsize(offer.dtype)
    return DLPackCase(replace(offer, misalignment=misalignment, byte_offset=byte_offset))


def generate_dtype_case(source: Source) -> DLPackCase:
    dtype = source.choice(_SCALAR_DTYPES)
    return DLPackCase(Offer(_generate_sizes(source), None, dtype, source.choice(((1, 1), None))))


def _generate_unusual_dtype(source: Source) -> DataType:
    if source.chance(0.3):
        return source.choice(_RARE_DTYPES + _UNKNOWN_DTYPES)
    code, bits, _ = source.choice(_SCALAR_DTYPES)
    if source.chance(0.5):
        widths = [width for width in _WIDTHS if (code, width, 1) not in _SCALAR_DTYPES]
        return code, source.choice(widths), 1
    return code, bits, source.choice((2, 3, 4, 16))


def generate_unusual_dtype_case(source: Source) -> DLPackCase:
    dtype = _generate_unusual_dtype(source)
    return DLPackCase(Offer(_generate_sizes(source), None, dtype, source.choice(((1, 1), None))))


def generate_empty_case(source: Source) -> DLPackCase:
    sizes = [*_generate_sizes(source)]
    if source.chance(0.2):
        sizes[0] = source.choice((2**31, 2**32 + 1))
    sizes[-1 - source.integer(0, len(sizes) - 1)] = 0
    offer = _generate_offer(source, tuple(sizes))
    if source.chance(0.3):
        offer = _replace_strides(offer, [source.integer(0, 3) for _ in sizes])
    return DLPackCase(replace(offer, has_data=not source.chance(0.5)))


def generate_rank_zero_case(source: Source) -> DLPackCase:
    return DLPackCase(_generate_offer(source, ()))


def generate_values_case(source: Source) -> DLPackCase:
    if source.chance(0.3):
        return DLPackCase(_generate_strided_offer(source))
    return DLPackCase(replace(_generate_offer(source), dtype=source.choice(_READABLE_DTYPES)))


def generate_version_case(source: Source) -> DLPackCase:
    offer = _generate_offer(source)
    if source.chance(0.25):
        return DLPackCase(replace(offer, version=None, takes_keywords=False))
    version = source.choice(((1, 0), None, (1, 1), (1, 2), (1, 3), (1, 1000)))
    return DLPackCase(replace(offer, version=version))


def generate_major_version_case(source: Source) -> DLPackCase:
    version = (source.choice((2, 3, 2**8 + 1, 2**31 + 1)), source.integer(0, 2))
    return DLPackCase(replace(_generate_offer(source), version=version))


def generate_device_case(source: Source) -> DLPackCase:
    device = (source.choice(_FOREIGN_DEVICE_TYPES), source.integer(0, 1))
    return DLPackCase(replace(_generate_offer(source), device=device))


def generate_flags_case(source: Source) -> DLPackCase:
    flags = source.choice((READ_ONLY, IS_COPIED, READ_ONLY | IS_COPIED))
    return DLPackCase(replace(_generate_offer(source), version=(1, 0), flags=flags))


def generate_read_only_case(source: Source) -> DLPackCase:
    offer = replace(_generate_offer(source), version=(1, 0), flags=READ_ONLY)
    return DLPackCase(offer, source.choice(_MAX_VERSIONS), copy=source.choice((None, False, True)))


def generate_copy_case(source: Source) -> DLPackCase:
    offer = _generate_strided_offer(source) if source.chance(0.3) else _generate_offer(source)
    max_version = source.choice(((1, 0), None))
    return DLPackCase(offer, max_version, copy=source.choice((True, False, None)))


def generate_request_case(source: Source) -> DLPackCase:
    offer = _generate_offer(source)
    dl_device = source.choice((None, None, None, CPU_DEVICE, (7, 0), (99, 0)))
    return DLPackCase(offer, source.choice(_MAX_VERSIONS), dl_device)


def generate_deleter_case(source: Source) -> DLPackCase:
    offer = _generate_offer(source)
    if source.chance(0.1):
        offer = replace(offer, sizes=(0,), has_data=not source.chance(0.5))
    return DLPackCase(replace(offer, has_deleter=not source.chance(0.1)))


_OFTEN_REJECTED = (
    generate_unusual_dtype_case,
    generate_major_version_case,
    generate_device_case,
    generate_strided_case,
    generate_offset_case,
    generate_sizes_case,
    generate_flags_case,
)


def generate_rejected_case(source: Source) -> DLPackCase:
    return source.choice(_OFTEN_REJECTED)(source)


def generate_lifetime_case(source: Source) -> DLPackCase:
    offer = _generate_offer(source)
    return DLPackCase(offer, consumed=tuple([source.chance(0.5) for _ in source.repeat(3, 0.5, 1)]))
