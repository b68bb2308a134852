"""Escaping and formatting of text, shared by all renderers and by error messages."""

from collections.abc import Sequence

from opconform.reports.model import Result, TargetInfo


def escape_line(text: str) -> str:
    """Escape the line breaks and other non-printable characters in `text`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_multiline(text: str) -> str:
    """Escape the non-printable characters in `text`, except for line feeds and tabs."""
    text = text.rstrip("\n")
    if text.replace("\n", "").isprintable():
        return text
    return "".join(char if char in "\n\t" else escape_line(char) for char in text)


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def format_target(target: TargetInfo) -> str:
    """Format `target` with its versions: `torch.ops 2.14.1 (torchvision 0.29.1)`."""
    libraries = f"({format_libraries(target)})" if target.libraries else ""
    words = target.name, target.version, target.variant, libraries
    return escape_line(" ".join(filter(None, words)))


def format_libraries(target: TargetInfo) -> str:
    return ", ".join(f"{name} {version}" for name, version in target.libraries.items())


def format_status(result: Result) -> str:
    """Format the status of `result`, with its failure count if it has one: `2 failed`."""
    if result.is_not_reached:
        return "not reached"
    if result.display_status not in ("failed", "known") or not result.failures:
        return result.display_status
    new_count = sum(not failure.known for failure in result.failures)
    return f"{new_count or len(result.failures)} {result.status}"


def format_table_status(result: Result) -> str:
    """Format `result` for a table in which `passed` counts rules. `2 new` counts failures."""
    return format_status(result).replace(" failed", " new")


def format_names(names: Sequence[str], max_count: int = 5) -> str:
    listed = ", ".join(names[:max_count])
    return f"{listed} and {len(names) - max_count:,} more" if len(names) > max_count else listed


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the plural of `noun`: `1 case`, `1,000 cases`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
