"""The exception for a malformed operator list."""

from ..errors import RefusalError

_MAX_EXCERPT_LENGTH = 60


class ListError(RefusalError, ValueError):
    """An operator list is malformed. `line` is 1-based."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message, line)
        self.message = message
        self.line = line

    def __str__(self) -> str:
        return f"line {self.line}: {self.message}"


def quote_excerpt(text: str) -> str:
    """Return `text` quoted, and truncated for use in an error message."""
    return repr(text if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[:_MAX_EXCERPT_LENGTH]}...")
