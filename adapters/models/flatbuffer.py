"""A minimal FlatBuffers reader that checks the bounds of every offset."""

import struct
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

from opconform.adapters.models.model import UnreadableModelError

CORRUPT_FILE_MESSAGE = "is truncated or corrupt"


class FlatBuffer:
    def __init__(self, data: mmap) -> None:
        self._data = data
        # Tables may share children, so without a limit a small file could take forever to read.
        self._remaining_reads = min(100_000 + 4 * len(data), 20_000_000)
        self._strings: dict[int, str] = {}

    @property
    def root(self) -> "FlatBufferTable":
        return FlatBufferTable(self, self.resolve_offset(0))

    def read_scalars(self, format_code: str, position: int, count: int = 1) -> tuple[int, ...]:
        """Read `count` values of the `struct` type `format_code` at the byte `position`."""
        self._remaining_reads -= count + 1
        if position < 0 or position + count * struct.calcsize(format_code) > len(self._data):
            raise UnreadableModelError(CORRUPT_FILE_MESSAGE)
        if self._remaining_reads < 0:
            raise UnreadableModelError("is too large, or has cyclic table references")
        return struct.unpack_from(f"<{count}{format_code}", self._data, position)

    def read_string(self, position: int) -> str:
        """Read the string at `position`. One that many tables share counts once as read."""
        if position not in self._strings:
            content = self.read_scalars("B", position + 4, self.read_scalars("I", position)[0])
            try:
                self._strings[position] = bytes(content).decode()
            except UnicodeDecodeError:
                raise UnreadableModelError(CORRUPT_FILE_MESSAGE) from None
        return self._strings[position]

    def resolve_offset(self, position: int) -> int:
        """Return the position that the offset stored at `position` points to."""
        return position + self.read_scalars("I", position)[0]


class FlatBufferTable(NamedTuple):
    """A table whose fields are numbered from 0 in schema order. A union is a tag and a value."""

    buffer: FlatBuffer
    position: int

    def read_scalar(self, field: int, format_code: str) -> int:
        position = self._locate_field(field)
        return self.buffer.read_scalars(format_code, position)[0] if position else 0

    def read_vector(self, field: int, format_code: str) -> tuple[int, ...]:
        return self.buffer.read_scalars(format_code, *self._locate_vector(field))

    def read_string(self, field: int) -> str:
        position = self._locate_field(field)
        return self.buffer.read_string(self.buffer.resolve_offset(position)) if position else ""

    def read_strings(self, field: int) -> list[str]:
        return [*map(self.buffer.read_string, self._locate_items(field))]

    def find_table(self, field: int) -> "FlatBufferTable | None":
        if not (position := self._locate_field(field)):
            return None
        return FlatBufferTable(self.buffer, self.buffer.resolve_offset(position))

    def read_table(self, field: int) -> "FlatBufferTable":
        if not (table := self.find_table(field)):
            raise UnreadableModelError(CORRUPT_FILE_MESSAGE)
        return table

    def read_tables(self, field: int) -> Iterator["FlatBufferTable"]:
        return (FlatBufferTable(self.buffer, position) for position in self._locate_items(field))

    def _locate_items(self, field: int) -> Iterator[int]:
        """Yield the position of each table or string in the vector `field`."""
        start, count = self._locate_vector(field)
        for index, offset in enumerate(self.buffer.read_scalars("I", start, count)):
            yield start + 4 * index + offset

    def _locate_field(self, field: int) -> int:
        """Return the position of `field` in the buffer, or 0 if it is absent."""
        vtable = self.position - self.buffer.read_scalars("i", self.position)[0]
        (vtable_size,) = self.buffer.read_scalars("H", vtable)
        slot = 4 + 2 * field
        if slot >= vtable_size:
            return 0
        (offset,) = self.buffer.read_scalars("H", vtable + slot)
        return self.position + offset if offset else 0

    def _locate_vector(self, field: int) -> tuple[int, int]:
        """Return the position of the first element of the vector `field`, and its length."""
        if not (position := self._locate_field(field)):
            return 0, 0
        position = self.buffer.resolve_offset(position)
        return position + 4, self.buffer.read_scalars("I", position)[0]
