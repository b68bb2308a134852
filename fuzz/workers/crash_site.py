"""The location in the user's Python code at which a worker crashed."""

import faulthandler
import linecache
import re
from collections.abc import Sequence
from zlib import crc32

from opconform.reports.model import SourceLocation
from opconform.reports.repository import read_location

SITE_PREFIX = "at:"
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_MAX_FRAMES = 3


def record_stack_on_crash(descriptor: int) -> None:
    """Make a fatal signal write the Python stack to `descriptor`."""
    faulthandler.enable(descriptor, all_threads=False)


def parse_crash_site(stack: str, library_pattern: str) -> str:
    """Return a feature for the innermost frames of `stack` outside `library_pattern`.

    It is a digest of their source text, so that it survives edits elsewhere in the file.
    """
    frames = _list_user_frames(stack, library_pattern)[:_MAX_FRAMES]
    if not frames:
        return ""
    # Two identical statements differ by the line before them, such as their condition.
    lines = [
        linecache.getline(file, int(line) + offset).strip()
        for file, line, _ in frames
        for offset in (-1, 0)
    ]
    _, _, function_name = frames[0]
    return format_site(function_name, lines)


def parse_crash_location(stack: str, library_pattern: str) -> SourceLocation | None:
    """Return the line of the innermost frame of `stack` outside `library_pattern`."""
    frames = _list_user_frames(stack, library_pattern)
    return read_location(frames[0][0], int(frames[0][1])) if frames else None


def _list_user_frames(stack: str, library_pattern: str) -> list[tuple[str, str, str]]:
    return [frame for frame in _FRAME.findall(stack) if not re.match(library_pattern, frame[0])]


def format_site(name: str, source_lines: Sequence[str] = ()) -> str:
    """Return the feature for a crash in `name`, with a digest of any `source_lines`."""
    digest = f":{crc32(repr(source_lines).encode()):08x}" if source_lines else ""
    return f"{SITE_PREFIX}{name}{digest}"
