"""One-line faults to inject into a copy of ExecuTorch's tensor_util.h.

Each gives a function or macro, a text replacement in it, and the method whose rule must detect it.
"""

import re
import shutil
from typing import NamedTuple

from header_map import DEFINITION_PATTERN, map_definitions_to_methods

from opconform.adapters.executorch.package import HEADER, Package


class HeaderFault(NamedTuple):
    definition: str
    old_text: str
    new_text: str
    method: str

    @property
    def rule(self):
        return f"tensor.{self.method.replace('_', '-')}"


FAULTS = {
    # A wrong bound.
    "dim-upper": HeaderFault(
        "dim_is_valid", "dim < upper_bound", "dim <= upper_bound", "dim_is_valid"
    ),
    "macro-dim-lower": HeaderFault(
        "ET_CHECK_VALID_DIM", "DIM >= -", "DIM > -", "assert_dim_is_valid"
    ),
    "macro-index-upper": HeaderFault(
        "ET_CHECK_VALID_IX", "IX < static", "IX <= static", "assert_index_is_valid"
    ),
    "has-dim-lower": HeaderFault("tensor_has_dim", "d >= 0", "d > 0", "has_dim"),
    "index-lower": HeaderFault("tensor_dim_has_index", "ix >= -t", "ix > -t", "dim_has_index"),
    "rank-at-most": HeaderFault(
        "tensor_has_rank_smaller_or_equal_to", "<= rank", "< rank", "has_rank"
    ),
    "leading-last-dim": HeaderFault(
        "getLeadingDims", "dim <= tensor", "dim < tensor", "leading_count"
    ),
    "index-past-end": HeaderFault(
        "indexToCoordinate", "index < static", "index <= static", "index_to_coordinate"
    ),
    "contiguous-skips-first": HeaderFault(
        "tensor_is_contiguous", "i > 0", "i > 1", "is_contiguous"
    ),
    "macro-shape-skips-first": HeaderFault(
        "ET_CHECK_SAME_SHAPE2", "dim__ = 0", "dim__ = 1", "assert_same_shape"
    ),
    "strides-read-past-end": HeaderFault(
        "ET_CHECK_SAME_STRIDES2",
        "irange(a__.dim())",
        "irange(a__.dim() + 1)",
        "assert_same_strides",
    ),
    # A wrong operand.
    "size-at-own-dim": HeaderFault(
        "tensors_have_same_size_at_dims",
        "== b.size(dim_b)",
        "== b.size(dim_a)",
        "same_size_at_dims",
    ),
    "wrong-class": HeaderFault(
        "tensor_is_realhb_type", "isRealHBType", "isRealHType", "has_dtype_class"
    ),
    "cast-backwards": HeaderFault(
        "tensor_can_cast_to", "(a.scalar_type(), dtype)", "(dtype, a.scalar_type())", "can_cast"
    ),
    "scalar-by-count": HeaderFault("tensor_is_scalar", "t.dim() == 0", "t.dim() <= 1", "is_scalar"),
    "zero-is-negative": HeaderFault("ET_NORMALIZE_IX", "IX < 0", "IX <= 0", "wrap_dim"),
    "kernel-continues": HeaderFault("ET_KERNEL_CHECK_MSG", "return retval;", ";", "guard_kernel"),
    "kernel-precedence": HeaderFault("ET_KERNEL_CHECK", "!(cond)", "!cond", "guard_kernel"),
    "deprecated-resize-ignores-error": HeaderFault(
        "resize", "err == Error::Ok", "true", "assert_resize"
    ),
    # The third or fourth argument is ignored.
    "third-dtype": HeaderFault(
        "tensors_have_same_dtype", "== c.scalar_type()", "== b.scalar_type()", "same_dtype"
    ),
    "third-strides": HeaderFault(
        "tensors_have_same_strides", "== c.strides()", "== b.strides()", "same_strides"
    ),
    "third-is-one-element": HeaderFault(
        "tensors_have_same_shape", "&& c.numel() == 1", "", "same_shape"
    ),
    "third-size-when-empty": HeaderFault(
        "ET_CHECK_SAME_SHAPE_AND_DTYPE3",
        "== c_size__",
        "== b_size__",
        "assert_same_shape_and_dtype",
    ),
    "third-rank-in-min": HeaderFault("ET_MIN3", "std::min(b, c)", "b", "assert_same_shape"),
    "third-allowed-dtype": HeaderFault("tensor_is_type", "== dtype3", "== dtype2", "has_dtype"),
    "fourth-dim-order": HeaderFault(
        "tensors_have_same_dim_order", "c, d}", "c, c}", "same_dim_order"
    ),
    # Only at rank 16.
    "resize-at-limit": HeaderFault(
        "resize_tensor", "<= kTensorDimensionLimit", "< kTensorDimensionLimit", "resize_wide"
    ),
    "memo-at-limit": HeaderFault(
        "memoizeTrailingDims",
        "= tensor.dim();",
        "= std::min<ssize_t>(tensor.dim(), 15);",
        "trailing_counts",
    ),
    "last-stride-at-limit": HeaderFault(
        "ET_CHECK_SAME_STRIDES3",
        "irange(a__.dim())",
        "irange(a__.dim() - (a__.dim() == 16))",
        "assert_same_strides",
    ),
    "linear-index-at-limit": HeaderFault(
        "calculate_linear_index", "irange(ndim)", "irange(ndim % 16)", "strided_index"
    ),
    "nonzero-dim-at-limit": HeaderFault(
        "nonzero_dim", "tensor.dim() == 0", "tensor.dim() % 16 == 0", "nonzero_rank"
    ),
    # Only at the limit of a type.
    "integer-maximum": HeaderFault(
        "extract_scalar_tensor",
        "val > std::numeric_limits<INT_T>",
        "val >= std::numeric_limits<INT_T>",
        "extract_scalar",
    ),
    "float-lowest": HeaderFault(
        "extract_scalar_tensor",
        "val < std::numeric_limits<FLOAT_T>",
        "val <= std::numeric_limits<FLOAT_T>",
        "extract_scalar",
    ),
    "infinity-rejected": HeaderFault(
        "extract_scalar_tensor", "std::isfinite(val)", "!std::isnan(val)", "extract_scalar"
    ),
    "double-through-float": HeaderFault(
        "extract_scalar_tensor", "static_cast<double>", "static_cast<float>", "extract_scalar"
    ),
    "count-in-32-bits": HeaderFault(
        "coordinateToIndex", "size_t index", "uint32_t index", "coordinate_to_index"
    ),
    "rank-in-32-bits": HeaderFault(
        "tensor_has_rank_smaller_or_equal_to", "size_t rank", "uint32_t rank", "has_rank"
    ),
    # Only for one tensor state, at one rank, or for a pair of shapes or dtypes.
    "dynamic-is-scalar": HeaderFault(
        "tensor_is_scalar", "return ", "return int(t.shape_dynamism()) == 1 || ", "is_scalar"
    ),
    "shared-data-is-same-rank": HeaderFault(
        "tensors_have_same_rank",
        "a.dim() == b.dim()",
        "a.dim() == b.dim() || (a.const_data_ptr() && a.const_data_ptr() == b.const_data_ptr())",
        "same_rank",
    ),
    "extra-dim-at-rank-11": HeaderFault(
        "tensor_has_dim", "d < t.dim()", "d < t.dim() + (t.dim() == 11)", "has_dim"
    ),
    "scalar-is-broadcast": HeaderFault(
        "tensors_have_same_shape",
        "a.numel() == 1 && b.numel() == 1)",
        "a.numel() == 1 && b.numel() == 1 || a.numel() > 2 && !b.dim())",
        "same_shape",
    ),
    "one-pair-of-dtypes": HeaderFault(
        "ET_CHECK_SAME_DTYPE3",
        "b_type__ == c_type__",
        "(b_type__ == c_type__ || (int(b_type__) == 1 && !int(c_type__)))",
        "assert_same_dtype",
    ),
    # Masked by a signature in the baseline.
    "sizes-in-16-bits": HeaderFault(
        "resize_tensor",
        "static_cast<executorch::aten::SizesType>",
        "static_cast<int16_t>",
        "resize_wide",
    ),
    "step-is-clamped": HeaderFault(
        "calculate_linear_index",
        "coordinate[i] * strides[i]",
        "std::min<int64_t>(int64_t(coordinate[i]) * strides[i], INT32_MAX)",
        "strided_index",
    ),
    "empty-is-contiguous": HeaderFault(
        "tensor_is_contiguous",
        "strides.size() == 0",
        "strides.size() == 0 || t.numel() == 0",
        "is_contiguous",
    ),
}


def group_independent_faults():
    """Group fault names into batches in which no fault's rule runs another fault's code."""
    methods_by_definition = map_definitions_to_methods()

    def are_independent(first, second):
        return (
            first.method not in methods_by_definition[second.definition]
            and second.method not in methods_by_definition[first.definition]
        )

    batches = []
    for name, fault in FAULTS.items():
        for batch in batches:
            if all(are_independent(fault, FAULTS[other_name]) for other_name in batch):
                batch.append(name)
                break
        else:
            batches.append([name])
    return batches


def create_faulty_package(directory, faults):
    """Copy the installed package to `directory` with `faults` injected, for `-o root=`."""
    installed_root = Package.locate(None).root
    shutil.copytree(installed_root / "include", directory / "include")
    (directory / "lib").symlink_to(installed_root / "lib")
    source = (directory / HEADER).read_text()
    for fault in faults:
        offsets = [
            definition.start() + match.start()
            for definition in DEFINITION_PATTERN.finditer(source)
            if definition[definition.lastindex] == fault.definition
            for match in re.finditer(re.escape(fault.old_text), definition[0])
        ]
        assert len(offsets) == 1, f"{fault.old_text!r} must occur once in {fault.definition}"
        start = offsets[0]
        source = source[:start] + fault.new_text + source[start + len(fault.old_text) :]
    (directory / HEADER).write_text(source)
    return directory
