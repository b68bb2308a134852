"""The exceptions that the reference implementation raises."""


class RefusalError(Exception):
    """The base class of every exception raised for rejected input."""


class SchemaError(RefusalError, ValueError):
    """A schema is malformed, or a Python signature has no equivalent schema."""


class ParseError(SchemaError):
    """Schema text is malformed. `line` and `column` are 1-based."""

    def __init__(self, message: str, text: str, offset: int) -> None:
        super().__init__(message, text, offset)
        self.message = message
        self.line = text.count("\n", 0, offset) + 1
        self.column = offset - text.rfind("\n", 0, offset)
        self._text = text

    def __str__(self) -> str:
        start = max(0, self.column - 60)
        excerpt = self._text.split("\n")[self.line - 1][start : start + 100]
        printable_excerpt = "".join(char if char.isprintable() else " " for char in excerpt)
        line_prefix = f"line {self.line}, " if "\n" in self._text else ""
        caret = "^".rjust(self.column - start)
        location = f"{line_prefix}column {self.column}"
        return f"{self.message} at {location}\n  {printable_excerpt}\n  {caret}"


class RegistrationError(RefusalError):
    """A definition, kernel or fallback that cannot be registered."""


class CallError(RefusalError):
    """A call has no operator or no kernel, or its values do not match the schema."""


class TensorError(RefusalError, ValueError):
    """A tensor's fields are invalid, or a tensor operation returns an error."""


class AbortError(RefusalError):
    """An assertion or precondition failed, which would abort the process in a real runtime."""


class OpsetError(RefusalError):
    """A model's opset imports do not resolve a node to a usable schema."""


class BuildError(RefusalError):
    """A required feature is excluded from the build."""
