"""Standard output that raises `UsageError` for a write error, whichever library writes."""

import io
import os
import sys
from typing import Any

from opconform.reports.errors import UsageError


class CheckedOutput(io.FileIO):
    """Discards all data after the first error, so that the flush at exit does not fail."""

    _has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._has_failed else super().write(data)
        except OSError as error:
            self._has_failed = True
            raise UsageError(f"cannot write to standard output: {error.strerror}") from None


def wrap_standard_output() -> None:
    original = sys.stdout
    if original is not sys.__stdout__:  # the caller captures it
        return
    if original is None:
        # Descriptor 1 is closed. Reserve it, read-only, so that no other file is opened as 1.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 1)
    sys.stdout = io.TextIOWrapper(
        io.BufferedWriter(CheckedOutput(1, "w", closefd=False)),
        encoding=getattr(original, "encoding", None),
        errors="backslashreplace",
        line_buffering=True,
    )
