"""Drawing of a tensor over its storage, with its wrong elements and stray accesses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from math import prod
from operator import mul

from opconform.reports.formatting import format_count
from opconform.reports.marks import Index, MarkedTensor, get_column_dim, sample_indices
from opconform.reports.render.drawings import (
    Drawing,
    ElementCell,
    ElementRow,
    LayoutDrawing,
    StorageCell,
    StorageStyle,
    TableDrawing,
)

_MAX_GAP = 3
_MAX_FULL_RANK = 4
_ELLIPSIS = StorageCell("…", "ellipsis")


def draw_layout(tensor: MarkedTensor, caption: str = "") -> Drawing:
    """Draw a sample of the elements of `tensor`, and its storage if its strides are known."""
    sizes, strides = tensor.sizes, tensor.strides
    caption = caption or _format_tensor(tensor)
    if 0 in sizes and strides and not tensor.stray:
        return _draw_empty_tensor(caption, sizes, strides)
    compared = {element.index: element for element in tensor.elements}
    indices = list(compared) or sample_indices(sizes)
    dims = [dim for dim, size in enumerate(sizes) if size != 1 or len(sizes) <= _MAX_FULL_RANK]
    cells = {}
    cells_by_offset: dict[int, list[ElementCell]] = defaultdict(list)
    for index in indices:
        cell = cells[index] = ElementCell(_format_index([index[dim] for dim in dims]))
        if element := compared.get(index):
            cell.actual, cell.is_wrong = element.actual, element.is_wrong
            cell.expected = element.expected if element.is_wrong else ""
        if strides is not None:
            cell.offset = tensor.offset + sum(map(mul, index, strides))
            cells_by_offset[cell.offset].append(cell)
    storage = [] if strides is None else [*_draw_storage(tensor, cells_by_offset)]
    notes = [*_describe_marks(tensor)]
    if len(indices) < prod(sizes):
        notes.append(f"{len(indices)} of the elements are shown.")
    if any(len(shared_cells) > 1 for shared_cells in cells_by_offset.values()):
        notes.append("A storage cell with a double border holds several elements.")
    if len(dims) < len(sizes):
        notes.append("Indices omit the dims of size 1.")
    columns, rows = _arrange_cells(cells, sizes, dims)
    return LayoutDrawing(caption, columns, rows, storage, " ".join(notes))


def _draw_empty_tensor(caption: str, sizes: Index, strides: Index) -> TableDrawing:
    return TableDrawing(
        caption,
        ("dim", "size", "stride"),
        [
            ("plain" if size else "gap", (str(dim), f"{size:,}", f"{stride:,}"))
            for dim, (size, stride) in enumerate(zip(sizes, strides, strict=True))
        ],
        "The tensor has no elements, so its strides address no storage.",
    )


def _format_tensor(tensor: MarkedTensor) -> str:
    strides = f", strides {list(tensor.strides)}" if tensor.strides else ""
    offset = f", offset {tensor.offset:,}" if tensor.offset else ""
    return f"{tensor.name}: {tensor.dtype}{list(tensor.sizes)}{strides}{offset}"


def _format_index(index: Sequence[int | str]) -> str:
    return f"[{','.join(map(str, index))}]"


def _arrange_cells(
    cells: Mapping[Index, ElementCell], sizes: Index, dims: Sequence[int]
) -> tuple[list[int | None], list[ElementRow | None]]:
    """Return the column indices and the rows of `cells`, with None for each omitted range."""
    if not (sizes and cells):
        return [], [ElementRow("[]", [cell]) for cell in cells.values()]
    column_dim = get_column_dim(sizes)
    columns = _separate_ranges(sorted({index[column_dim] for index in cells}))
    row_strides = [prod(sizes[dim + 1 : column_dim]) for dim in range(column_dim)]
    rows = {}
    for row_number, group in groupby(cells, lambda index: sum(map(mul, index, row_strides))):
        indices = {index[column_dim]: index for index in group}
        first_index = next(iter(indices.values()))
        label = _format_index([":" if dim == column_dim else first_index[dim] for dim in dims])
        row_cells = [None if column is None else cells[indices[column]] for column in columns]
        rows[row_number] = ElementRow(label, row_cells)
    return columns, [None if key is None else rows[key] for key in _separate_ranges(list(rows))]


def _separate_ranges(numbers: Sequence[int]) -> list[int | None]:
    """Insert None between the ascending `numbers` wherever they are not consecutive."""
    separated: list[int | None] = [*numbers[:1]]
    for previous, number in pairwise(numbers):
        separated += [number] if number == previous + 1 else [None, number]
    return separated


def _draw_storage(
    tensor: MarkedTensor, cells_by_offset: Mapping[int, Sequence[ElementCell]]
) -> Iterator[StorageCell]:
    stray = tensor.stray
    stray_offsets = stray.offsets if stray else ()
    end = max(cells_by_offset, default=-1) + 1
    # An offset that is not in the sample may hold an element, or be a stray one.
    is_complete = sum(map(len, cells_by_offset.values())) == prod(tensor.sizes) and (
        not stray or stray.count == len(stray_offsets)
    )

    def draw_cell(offset: int) -> StorageCell:
        if stray and offset in stray_offsets:
            return StorageCell(f"{offset:,}", "stray", [stray.kind])
        cells = cells_by_offset.get(offset, ())
        style: StorageStyle = "unused" if 0 <= offset < end else "outside"
        if cells:
            style = "wrong" if any(cell.is_wrong for cell in cells) else "used"
        return StorageCell(f"{offset:,}", style, [cell.label for cell in cells], offset)

    offsets = sorted({0, *cells_by_offset, *stray_offsets}) if end or stray_offsets else []
    unobserved = None
    if stray and not stray_offsets:
        unobserved = StorageCell("…" if stray.side else "?", "stray", [stray.kind])
    if stray and unobserved and stray.side != "after":
        yield unobserved
    yield from map(draw_cell, offsets[:1])
    for previous, offset in pairwise(offsets):
        gap = range(previous + 1, offset)
        if len(gap) > (_MAX_GAP if is_complete else 0):
            yield _ELLIPSIS
        else:
            yield from map(draw_cell, gap)
        yield draw_cell(offset)
    if stray and unobserved and stray.side != "before":
        yield unobserved


def _describe_marks(tensor: MarkedTensor) -> Iterator[str]:
    element_count = prod(tensor.sizes)
    if tensor.wrong_count == element_count == 1:
        yield "Its only element is wrong."
    elif tensor.wrong_count:
        verb = "is" if tensor.wrong_count == 1 else "are"
        yield f"{tensor.wrong_count:,} of {format_count(element_count, 'element')} {verb} wrong."
    if not element_count:
        yield "The tensor has no elements."
    if not (stray := tensor.stray):
        return
    if stray.count:
        offsets = format_count(stray.count, "offset")
        yield f"A {stray.kind} outside the elements was observed at {offsets}."
    elif stray.side:
        yield f"A guard page caught an access {stray.side} the storage."
    else:
        yield "The result depends on memory outside these elements. The offset was not observed."
