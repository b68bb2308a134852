"""Tables of kernels that are selected by kernel key, with matching and nearly matching lookups."""

from collections.abc import Iterator

from msgspec import Struct

from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.generators.tensor import layouts
from opconform.fuzz.source import Source
from opconform.reference_impl.dispatch.kernel_table import KernelKey

MAX_KEY_TENSORS = 16
"""A runtime may reject a lookup with more tensors than this."""
_OPERATOR = "ns::f"
_SIMILAR_OPERATORS = ("ns::f.out", "ns::f2", "n::f", "ns::F", "ns::f.out2")
_MAX_FORMATTED_TENSORS = 4
_OPERATORS = (_OPERATOR, *_SIMILAR_OPERATORS)


def _format_key(key: KernelKey) -> str:
    entries = [f"{dtype}{list(order)}" for dtype, order in key[:_MAX_FORMATTED_TENSORS]]
    if len(key) > _MAX_FORMATTED_TENSORS:
        entries.append(f"and {len(key) - _MAX_FORMATTED_TENSORS} more")
    return ", ".join(entries)


class KeyedKernel(Struct, frozen=True, omit_defaults=True):
    operator: str
    key: KernelKey | None = None
    """None for the operator's fallback kernel."""

    def __str__(self) -> str:
        return f"{self.operator}({'any' if self.key is None else _format_key(self.key)})"


class Lookup(Struct, frozen=True):
    operator: str
    key: KernelKey

    def __str__(self) -> str:
        return f"{self.operator}({_format_key(self.key)})"


KernelBatches = tuple[tuple[KeyedKernel, ...], ...]


class KeyedTable(Struct, frozen=True):
    """Each batch is registered by one call. Kernels are numbered from 0 across the batches."""

    batches: KernelBatches
    lookups: tuple[Lookup, ...]

    def __str__(self) -> str:
        lines = [f"register {'; '.join(map(str, batch))}" for batch in self.batches]
        return "\n".join(lines + [f"look up {lookup}" for lookup in self.lookups])


def _extract_features(table: KeyedTable) -> Iterator[str]:
    yield "kernel-table"
    for batch in table.batches:
        if len(batch) > 1:
            yield "batch"
        yield from ("fallback" for kernel in batch if kernel.key is None)
    for lookup in table.lookups:
        if not lookup.key:
            yield "no-tensors"
        if len(lookup.key) >= MAX_KEY_TENSORS:
            yield "tensors-at-limit"
        yield from ("two-digit-dim" for _, order in lookup.key if len(order) > 10)


def _generate_key_entry(source: Source) -> tuple[str, tuple[int, ...]]:
    rank = source.choice(layouts.RANKS_TO_LIMIT)
    return layouts.generate_dtype(source), layouts.generate_dim_order(source, rank)


def _generate_key(source: Source) -> KernelKey:
    if source.chance(0.05):
        return (("uint64", tuple(range(layouts.RANK_LIMIT))),) * MAX_KEY_TENSORS
    return tuple([_generate_key_entry(source) for _ in source.repeat(4, 0.4, min_count=1)])


def _generate_similar_key(source: Source, key: KernelKey) -> KernelKey:
    """Generate a key that differs from `key`. As text, one is often a prefix of the other."""
    index = layouts.generate_index(source, len(key))
    change = source.choice(("remove tensor", "add tensor", "dim order", "rank", "dtype"))
    dtype, order = key[index]
    if change == "remove tensor" and len(key) > 1:
        return key[:-1]
    if change == "add tensor" and len(key) < MAX_KEY_TENSORS:
        return *key, key[-1]
    if change == "dim order" and len(order) > 1:
        order = layouts.swap_random_items(source, order)
    elif change == "rank":
        order = tuple(range(abs(len(order) - 1)))
    else:
        dtype = source.choice([name for name in layouts.ALL_DTYPES if name != dtype])
    return *key[:index], (dtype, order), *key[index + 1 :]


def _split_into_batches(source: Source, kernels: list[KeyedKernel]) -> KernelBatches:
    batches: list[tuple[KeyedKernel, ...]] = []
    for kernel in kernels:
        if batches and source.chance(0.4):
            batches[-1] += (kernel,)
        else:
            batches.append((kernel,))
    return tuple(batches)


def _generate_non_matching_kernels(
    source: Source, key: KernelKey, allow_fallback: bool = True
) -> list[KeyedKernel]:
    """Generate distinct kernels, none of which is an exact match for `key` in `_OPERATOR`."""
    kernels = []
    for _ in source.repeat(5, 0.7):
        if source.chance(0.5):
            operator = source.choice(_SIMILAR_OPERATORS)
            kernels.append(KeyedKernel(operator, source.choice((key, None))))
        elif allow_fallback and source.chance(0.3):
            kernels.append(KeyedKernel(_OPERATOR))
        else:
            kernels.append(KeyedKernel(_OPERATOR, _generate_similar_key(source, key)))
    return list(dict.fromkeys(kernels))


def _generate_kernels(source: Source, key: KernelKey) -> list[KeyedKernel]:
    """Generate a kernel for `key` and some non-matching kernels, in random order."""
    other_kernels = _generate_non_matching_kernels(source, key)
    return source.shuffled([KeyedKernel(_OPERATOR, key), *other_kernels])


def _generate_table(source: Source) -> KeyedTable:
    key = _generate_key(source)
    kernels = _generate_kernels(source, key)
    lookups = []
    for _ in source.repeat(6, 0.7, min_count=1):
        kernel = source.choice(kernels)
        lookup_key = kernel.key or key
        if source.chance(0.3):
            lookup_key = () if source.chance(0.2) else _generate_similar_key(source, lookup_key)
        operator = source.choice(_OPERATORS) if source.chance(0.2) else kernel.operator
        lookups.append(Lookup(operator, lookup_key))
    if source.chance(0.03):
        oversized_key = (("float32", (0, 1, 2, 3)),) * source.choice((17, 70, 200))
        lookups = [Lookup(_OPERATOR, oversized_key)]
    return KeyedTable(_split_into_batches(source, kernels), tuple(lookups))


def _generate_exact_and_fallback(source: Source) -> KeyedTable:
    """Generate an exact kernel and a fallback, with one lookup for each."""
    key = _generate_key(source)
    kernels = [KeyedKernel(_OPERATOR, key), KeyedKernel(_OPERATOR)]
    kernels += _generate_non_matching_kernels(source, key, allow_fallback=False)
    batches = _split_into_batches(source, source.shuffled(kernels))
    return KeyedTable(batches, (Lookup(_OPERATOR, key), Lookup(_OPERATOR, ())))


def _generate_near_miss(source: Source) -> KeyedTable:
    """Generate two lookups that match no kernel, followed by one that matches."""
    missing_key = _generate_key(source)
    registered_key = _generate_similar_key(source, missing_key)
    kernels = [KeyedKernel(_OPERATOR, registered_key)]
    kernels += _generate_non_matching_kernels(source, missing_key, allow_fallback=False)
    batches = _split_into_batches(source, source.shuffled(list(dict.fromkeys(kernels))))
    lookups = tuple(Lookup(_OPERATOR, key) for key in (missing_key, (), registered_key))
    return KeyedTable(batches, lookups)


def _generate_duplicate_kernel(source: Source) -> KeyedTable:
    """Generate a table in which one kernel is usually registered twice."""
    kernels = _generate_kernels(source, _generate_key(source))
    if not source.chance(0.3):
        kernels.insert(source.integer(0, len(kernels)), source.choice(kernels))
    return KeyedTable(_split_into_batches(source, kernels), ())


_CASE_KIND = CaseKind(KeyedTable, _extract_features)
TABLES = GeneratedCases(_CASE_KIND, _generate_table)
EXACT_AND_FALLBACK = GeneratedCases(_CASE_KIND, _generate_exact_and_fallback)
NEAR_MISSES = GeneratedCases(_CASE_KIND, _generate_near_miss)
DUPLICATE_KERNELS = GeneratedCases(_CASE_KIND, _generate_duplicate_kernel)
