"""Compile C++ shims on first use, and cache them by the content of their inputs."""

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

from opconform.reports.errors import UsageError
from opconform.reports.files import write_atomically

NO_COMPILER_MESSAGE = "it needs a C++ compiler: install one, or name it in $CXX"
_ERROR_LINE = re.compile(r"error(?!\.h)|undefined reference|multiple definition")


def get_cache_directory() -> Path:
    """Return $OPCONFORM_CACHE or the user's cache directory, creating it if necessary."""
    directory = Path(os.environ.get("OPCONFORM_CACHE") or platformdirs.user_cache_dir("opconform"))
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot create the cache directory {directory}: {error.strerror}. Set OPCONFORM_CACHE"
        ) from None
    return directory


def find_compiler() -> list[str] | None:
    """Return the command in $CXX (default: `c++`), or None if its program does not exist."""
    program, *flags = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    program_path = shutil.which(program)
    return [program_path, *flags] if program_path else None


def require_compiler() -> list[str]:
    """Return the compiler command, or raise `UsageError` if there is no compiler."""
    command = find_compiler()
    if not command:
        raise UsageError(NO_COMPILER_MESSAGE)
    return command


def build_shared_library(source: Path, flags: Sequence[str]) -> Path:
    """Compile `source` with `flags`, unless the result is cached, and return the library's path.

    A change to `source`, or to any header that it includes, causes a rebuild.
    """
    return _build_cached(source, ["-shared", "-fPIC", *flags], ".so")


def build_executable(source: Path, flags: Sequence[str]) -> Path:
    """Like `build_shared_library`, for a `source` that defines `main`."""
    return _build_cached(source, flags, "")


def build_object(source: Path, flags: Sequence[str]) -> Path:
    """Like `build_shared_library`, but return a position-independent object file."""
    return _build_cached(source, ["-c", "-fPIC", *flags], ".o")


def write_cached_source(name: str, text: str) -> Path:
    """Return a file in the cache that is called `name`.cpp and contains `text`."""
    path = get_cache_directory() / f"source-{_compute_digest([text], [])}" / f"{name}.cpp"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, os.fsencode(text))
    return path


def create_link_directory(name: str, links: Mapping[str, Path]) -> Path:
    """Return a directory in the cache with a symbolic link for each relative path in `links`."""
    directory = get_cache_directory() / f"{name}-{_compute_digest([repr(links)], [])}"
    for relative_path, target in links.items():
        link = directory / relative_path
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(target)
    return directory


def _build_cached(source: Path, flags: Sequence[str], suffix: str) -> Path:
    compiler = require_compiler()
    command_digest = _compute_digest([*compiler, *flags], [Path(compiler[0]), source])
    header_list = get_cache_directory() / f"{source.stem}-{command_digest}.headers"

    def get_output_path() -> Path:
        headers = map(Path, os.fsdecode(header_list.read_bytes()).splitlines())
        content_digest = _compute_digest([command_digest], headers)
        return header_list.with_name(f"{source.stem}-{content_digest}{suffix}")

    with header_list.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second worker waits, then finds the output cached
        if header_list.exists():
            cached_output = get_output_path()
            if cached_output.exists():
                return cached_output
        with tempfile.TemporaryDirectory(dir=header_list.parent) as build_directory:
            output = Path(build_directory, f"shim{suffix}")
            included_headers = _compile_source(compiler, source, flags, output)
            write_atomically(header_list, os.fsencode("\n".join(included_headers)))
            return output.replace(get_output_path())


def _compile_source(
    compiler: list[str], source: Path, flags: Sequence[str], output: Path
) -> list[str]:
    """Compile `source` into the file `output`, and return the headers that it included."""
    dependency_file = output.with_suffix(".d")
    options = ["-MMD", "-MF", str(dependency_file), "-MT", "shim", "-o", str(output)]
    process = subprocess.run(
        [*compiler, source, *options, *flags], capture_output=True, errors="replace"
    )
    if process.returncode:
        lines = process.stderr.splitlines() or [f"exit status {process.returncode}"]
        cause = next((line for line in lines if _ERROR_LINE.search(line)), lines[-1])
        raise UsageError(f"{compiler[0]} could not build {source.name}: {cause}")
    # The file is a make rule, "shim: SOURCE HEADER...", with the spaces in paths escaped.
    tokens = re.findall(r"(?:\\ |[^\s\\])+", os.fsdecode(dependency_file.read_bytes()))
    return [path.replace("\\ ", " ") for path in tokens[2:]]


def _compute_digest(strings: Iterable[str], files: Iterable[Path]) -> str:
    """Hash `strings` and the content of `files`. A missing file counts as empty."""
    digest = hashlib.sha256(os.fsencode("\0".join(strings)))
    for file in files:
        digest.update(hashlib.sha256(file.read_bytes() if file.exists() else b"").digest())
    return digest.hexdigest()[:24]
