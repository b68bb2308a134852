"""Bounded reads, atomic writes and overwrite checks for reports and other stored files."""

import fcntl
import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_IMODE, S_ISDIR
from typing import TypeVar
from uuid import uuid4

import msgspec

from opconform.reports.bounded_json import JsonError, check_bounds, decode_json
from opconform.reports.errors import UsageError
from opconform.reports.model import FORMAT, Report

MAX_BYTES = 256 * 2**20
Document = TypeVar("Document")
FileName = str | os.PathLike[str]
# ELF, and 64-bit and universal Mach-O.
_EXECUTABLE_MAGIC = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")


class _Header(msgspec.Struct):
    format: int


def read_versioned_json(
    path: Path, document_type: type[Document], description: str, max_format: int
) -> Document:
    """Decode the file at `path` as `document_type`, if its `format` is at most `max_format`.

    `description` names the kind of file in error messages, for example "report".
    """
    data = read_bounded_file(path, MAX_BYTES, description).removeprefix(BOM_UTF8)
    try:
        data.decode()
        check_bounds(data)
        header = decode_json(data, msgspec.json.Decoder(_Header).decode)
        if header.format > max_format:
            raise UsageError(f"{path} has format {header.format}, which needs a newer opconform")
        return decode_json(data, msgspec.json.Decoder(document_type).decode)
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save the {description} as UTF-8") from None
    except JsonError as error:
        cause = _convert_offsets_to_lines(str(error), data)
        raise UsageError(f"{path} is not an opconform {description}: {cause}") from None


def read_bounded_file(path: Path, max_bytes: int, description: str) -> bytes:
    """Read the file at `path`, or raise `UsageError` if it is longer than `max_bytes`."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size <= max_bytes:
                # A pipe or a device reports no size, and may be infinite.
                data = file.read(max_bytes + 1)
                if len(data) <= max_bytes:
                    return data
    except OSError as error:
        raise UsageError(f"cannot read the {description} {path}: {error.strerror}") from None
    raise UsageError(f"{path} is too large: a {description} is at most {max_bytes >> 20} MB")


def _convert_offsets_to_lines(message: str, data: bytes) -> str:
    """Replace each `byte N` in `message` with the number of the line of `data` at that offset."""

    def format_line(match: re.Match[str]) -> str:
        line_number = data.count(b"\n", 0, int(match[1])) + 1
        return f"line {line_number}"

    return re.sub(r"byte (\d+)", format_line, message)


def check_outputs(outputs: Mapping[str, FileName | None], inputs: Mapping[str, str]) -> None:
    """Raise `UsageError` unless every output can be written and overwrites no input."""
    check_overwrites(outputs, inputs)
    for name in outputs.values():
        if name is not None:
            check_writable(Path(name))


def check_overwrites(outputs: Mapping[str, FileName | None], inputs: Mapping[str, str]) -> None:
    """Raise `UsageError` if an output is the same file as an input or another output, or is code.

    `outputs` maps an option's name to its file, and `inputs` maps a file to its description.
    """
    descriptions = {get_file_identity(name): description for name, description in inputs.items()}
    for option, name in outputs.items():
        if name is None:
            continue
        identity = get_file_identity(name)
        if description := descriptions.get(identity) or _describe_code(Path(name)):
            raise UsageError(f"--{option} {name} would overwrite {description}")
        descriptions[identity] = f"the file of --{option}"


def get_file_identity(name: FileName) -> object:
    """Return a key that is equal for all paths of one file, including symbolic and hard links."""
    try:
        status = Path(name).stat()
    except OSError:
        # `missing/../file` does not exist, but writing to it replaces `file`.
        resolved = os.path.realpath(name)
        return get_file_identity(resolved) if os.path.exists(resolved) else resolved  # noqa: PTH110
    except ValueError:  # an embedded NUL
        return name
    return status.st_dev, status.st_ino


def _describe_code(path: Path) -> str | None:
    """Describe `path` if it contains code or settings, and otherwise return None.

    Code can be imported at any time during a run, so all of it counts as input.
    """
    with suppress(OSError, ValueError):
        resolved = Path(os.path.realpath(path))
        if is_stream(path) or not resolved.is_file():
            return None
        if ".py" in (path.suffix, resolved.suffix):
            return "a Python source file"
        if "pyproject.toml" in (path.name, resolved.name):
            return "a settings file"
        with resolved.open("rb") as file:
            if file.read(4) in _EXECUTABLE_MAGIC:
                return "an executable or a shared library"
    return None


def check_writable(path: Path) -> None:
    """Raise `UsageError` if `path` cannot be written, so that a run fails before it starts."""
    if description := _describe_code(path):
        raise UsageError(f"cannot write {path}: it is {description}")
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            if S_ISDIR(path.stat().st_mode):
                raise UsageError(f"cannot write {path}: it is a directory")
        directory = next(parent for parent in path.absolute().parents if parent.exists())
    except OSError as error:  # a name that is too long, or a symbolic link loop
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise UsageError(f"cannot write {path}: {directory} is not a writable directory")


def _find_standard_stream(path: Path) -> int | None:
    """Return the descriptor of standard output or standard error, if `path` is that file."""
    if path.exists():
        for descriptor in (1, 2):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or a standard stream, and cannot be rewritten."""
    return path.exists() and not (path.is_file() and _find_standard_stream(path) is None)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path` with `content`. A stream is written to directly."""
    temporary_path = path.resolve().with_name(f".opconform-{uuid4().hex}")
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # a device or a pipe must not be replaced
            return
        if descriptor := _find_standard_stream(path):
            # Output is redirected to this file, so replacing it would lose the log.
            with open(descriptor, "wb", closefd=False) as log:
                log.write(content)
            return
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _create_replacement(temporary_path, path.resolve(), content)
            temporary_path.replace(path.resolve())
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _create_replacement(path: Path, original: Path, content: bytes) -> None:
    """Create `path` with the mode of `original` and, where permitted, its owner and group."""
    status = original.stat() if original.exists() else None
    initial_mode = status.st_mode & 0o600 if status else 0o666
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, initial_mode)
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
        if status:
            with suppress(OSError):
                os.fchown(file.fileno(), -1, status.st_gid)
                os.fchown(file.fileno(), status.st_uid, -1)
            with suppress(PermissionError):  # a file system without modes, such as FAT
                os.fchmod(file.fileno(), S_IMODE(status.st_mode))


@contextmanager
def lock_for_update(path: Path) -> Iterator[None]:
    """Exclude other processes that read `path` and then replace it.

    The lock is on the parent directory, because a replacement changes the inode of `path`.
    """
    directory = path.resolve().parent
    try:
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    try:
        with suppress(OSError):  # a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def encode_json_text(document: str) -> bytes:
    """Encode `document` as UTF-8. A lone surrogate, which UTF-8 forbids, becomes escaped text."""
    escaped = re.sub("[\ud800-\udfff]", lambda match: f"\\\\u{ord(match[0]):x}", document)
    return (escaped + "\n").encode()


def read_report(path: str | Path) -> Report:
    return read_versioned_json(Path(path), Report, "report", FORMAT)


def write_report(report: Report, path: str | Path) -> None:
    # With `indent`, `json` uses its Python encoder, which is ten times slower.
    document = encode_json_text(json.dumps(msgspec.to_builtins(report), ensure_ascii=False))
    write_atomically(Path(path), msgspec.json.format(document, indent=2) + b"\n")
