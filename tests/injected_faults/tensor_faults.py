"""Faults to inject into the reference's tensor checks and arithmetic."""

from injected_faults.fault import InjectedFault

FAULTS = {
    "third-dtype-not-allowed": InjectedFault(
        "tensor/checks.py", "in dtypes:", "in dtypes[:2]:", "tensor.has-dtype"
    ),
    "bool-is-real": InjectedFault(
        "tensor/dialect.py",
        'real | {"float16"},',
        'real | {"float16", "bool"},',
        "tensor.has-dtype-class",
    ),
    "narrow-dialect-ignored": InjectedFault(
        "tensor/dialect.py",
        "if dialect.wide_unsigned_is_integral",
        "if True",
        "tensor.can-cast tensor.extract-scalar",
        tensor_dialect={"wide_unsigned_is_integral": False},
    ),
    "at-most-is-below": InjectedFault(
        "tensor/checks.py", "operator.le", "operator.lt", "tensor.has-rank"
    ),
    "one-element-is-scalar": InjectedFault(
        "tensor/checks.py",
        "if not tensor.sizes:",
        "if tensor.numel == 1:",
        "tensor.is-scalar tensor.examples",
    ),
    "lowest-dim-rejected": InjectedFault(
        "tensor/checks.py",
        "-rank <= dim < rank",
        "-rank < dim < rank",
        "tensor.dim-is-valid tensor.assert-dim-is-valid tensor.has-dim "
        "tensor.negative-dim-is-same-dim",
    ),
    "bad-dim-aborts": InjectedFault(
        "tensor/checks.py",
        "verdict = self.has_dim(tensor, dim)",
        "(verdict := self.has_dim(tensor, dim)).or_abort()",
        "tensor.check-does-not-abort",
    ),
    "index-at-size": InjectedFault(
        "tensor/checks.py",
        "index < size",
        "index <= size",
        "tensor.dim-has-index tensor.assert-index-is-valid",
    ),
    "any-empty-dim": InjectedFault(
        "tensor/checks.py",
        "tensor.sizes[dim] == 0",
        "0 in tensor.sizes",
        "tensor.has-non-empty-dim tensor.assert-has-non-empty-dim",
    ),
    "sizes-by-prefix": InjectedFault(
        "tensor/checks.py",
        "tensor.sizes == tuple(sizes)",
        "tensor.sizes[: len(sizes)] == sizes",
        "tensor.has-sizes",
    ),
    "sizes-in-16-bits": InjectedFault(
        "tensor/checks.py",
        "a.sizes[dim_a] == b.sizes[dim_b]",
        "(a.sizes[dim_a] - b.sizes[dim_b]) % 65536 == 0",
        "tensor.same-size-at-dims",
    ),
    "rank-0-is-rank-1": InjectedFault(
        "tensor/checks.py",
        "len(a.sizes) == len(b.sizes)",
        "(len(a.sizes) or 1) == (len(b.sizes) or 1)",
        "tensor.same-rank",
    ),
    "third-dtype-ignored": InjectedFault(
        "tensor/checks.py",
        "if other.dtype != first.dtype",
        "if others[0].dtype != first.dtype",
        "tensor.same-dtype tensor.assert-same-dtype tensor.same-shape-and-dtype "
        "tensor.three-is-pairwise",
    ),
    "empty-shapes-match": InjectedFault(
        "tensor/checks.py",
        "prod(other.sizes) == 1",
        "prod(other.sizes) <= 1",
        "tensor.same-shape tensor.assert-same-shape tensor.assert-same-shape-and-dtype",
    ),
    "sixteenth-stride-ignored": InjectedFault(
        "tensor/checks.py",
        "other.strides != first.strides",
        "other.strides[:15] != first.strides[:15]",
        "tensor.same-strides tensor.assert-same-strides",
    ),
    "channels-last-only-at-rank-4": InjectedFault(
        "tensor/checks.py",
        "CHANNELS_LAST.get(len(order))",
        "CHANNELS_LAST[4]",
        "tensor.same-dim-order tensor.assert-default-or-channels-last",
    ),
    "rank-limit-is-15": InjectedFault(
        "tensor/checks.py", "len(order) > self", "len(order) >= self", "tensor.has-dim-order"
    ),
    "size-2-strides-ignored": InjectedFault(
        "tensor/checks.py",
        "if sizes[dim] > 1",
        "if sizes[dim] > 2",
        "tensor.is-contiguous tensor.assert-is-contiguous",
    ),
    "resized-empty-strides-rejected": InjectedFault(
        "tensor/checks.py",
        "dense_strides = compute_dense_strides(sizes, order)",
        "dense_strides = compute_dense_strides(sizes, order, 0)",
        "tensor.resized-stays-contiguous",
        tensor_dialect={"every_stride_counts": True},
    ),
    "abort-needs-details": InjectedFault(
        "tensor/verdict.py",
        "if self.template:\n            raise",
        "if self.details[2:]:\n            raise",
        "tensor.assertion-agrees-with-check",
    ),
    "kernel-error-is-fixed": InjectedFault(
        "tensor/verdict.py", "= error, self", '= "InvalidArgument", self', "tensor.guard-kernel"
    ),
    "zero-wraps": InjectedFault(
        "tensor/indexing.py", "if dim < 0", "if dim <= 0", "tensor.wrap-dim"
    ),
    "scalar-has-rank-0": InjectedFault(
        "tensor/indexing.py", "len(tensor.sizes) or 1", "len(tensor.sizes)", "tensor.nonzero-rank"
    ),
    "empty-size-is-1": InjectedFault(
        "tensor/indexing.py",
        "return tensor.sizes[dim]",
        "return tensor.sizes[dim] or 1",
        "tensor.nonempty-size",
    ),
    "count-in-32-bits": InjectedFault(
        "tensor/indexing.py",
        "return count",
        "return count % 2**32",
        "tensor.leading-count tensor.trailing-count tensor.counts-multiply-to-numel",
    ),
    "count-never-overflows": InjectedFault(
        "tensor/indexing.py", "= 2**64", "= 2**640", "tensor.trailing-count"
    ),
    "memo-counts-zero-as-one": InjectedFault(
        "tensor/indexing.py", "empty_dim_size=0", "empty_dim_size=1", "tensor.trailing-counts"
    ),
    "index-follows-dim-order": InjectedFault(
        "tensor/indexing.py",
        "get_default_order(len(tensor.sizes))",
        "tensor.dim_order",
        "tensor.coordinate-to-index tensor.coordinate-to-index-memoised "
        "tensor.index-and-coordinate-are-inverses",
        tensor_dialect={"index_order": "row-major"},
    ),
    "buffer-index-is-row-major": InjectedFault(
        "tensor/indexing.py",
        "compute_dense_strides(tensor.sizes, tensor.dim_order)",
        "trailing_counts(tensor)",
        "tensor.coordinate-to-index tensor.coordinate-to-index-memoised",
        tensor_dialect={"index_order": "dim-order"},
    ),
    "index-is-column-major": InjectedFault(
        "tensor/indexing.py",
        "get_default_order(len(tensor.sizes))",
        "get_default_order(len(tensor.sizes))[::-1]",
        "tensor.coordinate-to-index tensor.trailing-counts",
    ),
    "dim-order-by-sorting-alone": InjectedFault(
        "tensor/indexing.py",
        "if strides == compute_dense_strides(sizes, order):",
        "if False:",
        "tensor.derive-dim-order",
    ),
    "index-past-end": InjectedFault(
        "tensor/indexing.py",
        "prod(tensor.sizes) - 1)",
        "prod(tensor.sizes) or -1)",
        "tensor.index-to-coordinate",
    ),
    "offset-is-added": InjectedFault(
        "tensor/indexing.py",
        "return distance",
        "return distance + tensor.offset",
        "tensor.strided-index",
    ),
    "excess-capacity-accepted": InjectedFault(
        "tensor/indexing.py", "capacity != len", "capacity < len", "tensor.read-dim-order"
    ),
    "slice-forgets-step": InjectedFault(
        "tensor/views.py", "strides[dim] * step", "strides[dim]", "tensor.view"
    ),
    "gaps-are-merged": InjectedFault(
        "tensor/views.py", "== size * stride", ">= size * stride", "tensor.view"
    ),
    "highest-value-rejected": InjectedFault(
        "tensor/scalars.py",
        "value <= target.max_value",
        "value < target.max_value",
        "tensor.extract-scalar tensor.assert-extract-scalar",
    ),
    "ties-round-up": InjectedFault(
        "tensor/dtypes.py", "+ quotient % 2 >", "+ 1 >", "tensor.extract-scalar"
    ),
    "capacity-shrinks": InjectedFault(
        "tensor/storage.py", "else self._capacity", "else tensor.numel", "tensor.resize"
    ),
    "stride-overflow-accepted": InjectedFault(
        "tensor/storage.py",
        "max(sizes + strides)",
        "max(sizes)",
        "tensor.resize-wide tensor.resize-unsigned tensor.assert-resize",
        tensor_dialect={"size_bits": 32},
    ),
    "rejected-resize-keeps-sizes": InjectedFault(
        "tensor/storage.py",
        "can_grow = tensor",
        "self.tensor = replace(tensor, sizes=sizes); can_grow = tensor",
        "tensor.refused-resize-changes-nothing",
    ),
    "smaller-source-accepted": InjectedFault(
        "tensor/storage.py",
        "destination_bytes != source_bytes",
        "destination_bytes < source_bytes",
        "tensor.share-data tensor.copy-data",
    ),
    "exact-buffer-rejected": InjectedFault(
        "tensor/storage.py",
        "len(buffer) < byte_count",
        "len(buffer) <= byte_count",
        "tensor.set-data",
    ),
    "reset-keeps-data": InjectedFault(
        "tensor/storage.py", "        self.data = None", "        pass", "tensor.reset-data"
    ),
    "sparse-indices-not-counted": InjectedFault(
        "tensor/storage.py",
        "8 * sparse_dims + ",
        "",
        "tensor.take-tensors tensor.take-tensors-within",
    ),
    "type-ignores-backend": InjectedFault(
        "tensor/types.py",
        "_BACKEND_INDICES.get(backend, len(_BACKENDS)), backend,",
        '0, "",',
        "tensor.type-is-backend-and-dtype tensor.has-type "
        "tensor.groups-partition-the-input tensor.generator-takes-its-state",
    ),
    "bias-type-not-checked": InjectedFault(
        "tensor/types.py", "(*required, bias)", "required", "tensor.convolves"
    ),
    "remaining-groups-not-sorted": InjectedFault(
        "tensor/grouping.py", "in sorted(open_groups)]", "in open_groups]", "tensor.take-tensors"
    ),
    "empty-group-is-closed": InjectedFault(
        "tensor/grouping.py",
        "if group_bytes and group_bytes",
        "if group and group_bytes",
        "tensor.take-tensors-within",
    ),
}
