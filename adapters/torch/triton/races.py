"""Detection of conflicting accesses by the programs of one launch, which run in order."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_LOGGED_LOADS = 1 << 20

Indices = NDArray[np.int64]


class AccessHistory:
    """Which programs have accessed each element of one storage. Programs are numbered from 1."""

    def __init__(self, element_count: int) -> None:
        self._element_count = element_count
        self._writers: NDArray[np.int32] | None = None
        """The last program that stored each element, negated if no store has changed the value."""
        self._first_readers: NDArray[np.int32] | None = None
        # Most storages are only read, so loads are logged, and applied only when there is a store.
        self._load_log: list[tuple[int, Indices]] = []
        self._logged_count = 0
        self._overwritten: dict[int, list[tuple[int, Indices]]] = {}
        """For each program, the later programs that changed elements that it had loaded."""

    def record_load(self, program: int, indices: Indices) -> None:
        self._load_log.append((program, indices))
        self._logged_count += indices.size
        if self._logged_count > _MAX_LOGGED_LOADS:
            self._apply_load_log()

    def _apply_load_log(self) -> None:
        if self._first_readers is None:
            self._first_readers = np.zeros(self._element_count, np.int32)
        for program, indices in self._load_log:
            self._first_readers[indices[self._first_readers[indices] == 0]] = program
        self._load_log.clear()
        self._logged_count = 0

    def find_other_writers(self, program: int, indices: Indices) -> NDArray[Any] | None:
        """Return the other program that changed each element or 0, or None if there is none."""
        if self._writers is None:
            return None
        writers = self._writers[indices]
        writers[(writers == program) | (writers < 0)] = 0
        return writers if np.count_nonzero(writers) else None

    def record_store(
        self, program: int, indices: Indices, is_changed: NDArray[np.bool_], is_ordered: bool
    ) -> tuple[int, int] | None:
        """Record a store, and return a lane that changes another program's store, and that program.

        `is_ordered` says that an atomic operation may order the store after those of others.
        """
        if self._writers is None:
            self._writers = np.zeros(self._element_count, np.int32)
        previous = self._writers[indices]
        was_stored = np.count_nonzero(previous)
        self._writers[indices] = np.where(
            is_changed | (previous > 0) if was_stored else is_changed, program, -program
        )
        if is_ordered:
            return None
        if self._load_log:
            self._apply_load_log()
        if self._first_readers is not None:
            readers = self._first_readers[indices]
            is_contested = is_changed & (readers != 0) & (readers != program)
            if np.count_nonzero(is_contested):
                reader = int(readers[is_contested][0])
                contested = indices[is_contested & (readers == reader)]
                self._overwritten.setdefault(reader, []).append((program, contested))
        if was_stored:
            lanes = np.flatnonzero(is_changed & (previous != 0) & (np.abs(previous) != program))
            if lanes.size:
                return int(lanes[0]), abs(int(previous[lanes[0]]))
        return None

    def list_overwritten_readers(self) -> list[int]:
        """Return the programs that loaded an element that a later program then changed."""
        return list(self._overwritten)

    def prepare_replay(self, reader: int) -> None:
        """Forget all stores but those that changed what `reader` had loaded."""
        self._writers = None
        if reader in self._overwritten:
            self._writers = np.zeros(self._element_count, np.int32)
            for program, indices in self._overwritten[reader]:
                self._writers[indices] = program
