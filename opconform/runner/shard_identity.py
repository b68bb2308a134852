"""Machine-independent descriptions of the configuration that all shards of a run must share."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec

from opconform.adapters.operator_selection import ImportedModule, OperatorSelection
from opconform.adapters.targets import EXEC_PREFIX


def describe_adapter(spec: str, adapter_options: Sequence[tuple[str, str]]) -> str:
    """Describe the adapter `spec`. Option values and commands may be secret, so they are hashed."""
    if spec.startswith(EXEC_PREFIX):
        words = shlex.split(spec.removeprefix(EXEC_PREFIX))
        return f"the exec: command {_compute_digest([*map(_normalize_argument, words)])}"
    description = f"the adapter {_normalize_argument(spec)}"
    options = {key: _normalize_argument(value) for key, value in adapter_options}
    if not options:
        return f"{description} with no -o"
    return f"{description} with -o {', '.join(sorted(options))} ({_compute_digest(options)})"


def describe_operators(modules: Sequence[ImportedModule], operator_names: Sequence[str]) -> str:
    """Describe `modules` and `operator_names`, which are in the order that the shards divide."""
    module_names = sorted({module.name for module in modules})
    files = sorted(
        {_normalize_path(module.file) for module in modules if module.file.endswith(".py")}
    )
    digest = _compute_digest([files, operator_names])
    return " ".join([*module_names, f"(operator list {digest})"])


def describe_operator_settings(selection: OperatorSelection, limits: Sequence[Any]) -> str:
    examples = shlex.join(sorted(map(_normalize_path, selection.examples)))
    description = f"--examples {examples}" if examples else "no --examples"
    return f"{description} with the operator settings {_compute_digest(limits)}"


def _compute_digest(value: Any) -> str:
    return sha256(ascii(msgspec.to_builtins(value, order="sorted")).encode()).hexdigest()[:12]


def _normalize_argument(argument: str) -> str:
    """Normalize the path in `argument`, which may be `PATH`, `KEY=PATH` or `FILE.py:Name`."""
    key, equals, value = argument.partition("=")
    if equals and "/" not in key:
        return f"{key}={_normalize_argument(value)}"
    file, colon, attribute = argument.rpartition(":")
    if colon and file.endswith(".py"):
        return f"{_normalize_path(file)}:{attribute}"
    is_path = argument.startswith(("/", "./", "../")) or argument.endswith(".py")
    return _normalize_path(argument) if is_path else argument


def _normalize_path(name: str) -> str:
    """Return a form of the path `name` that is equal on every machine.

    Python source is identified by its content. Builds are not reproducible, so any other path is
    relative to the working directory or, if it is outside, reduced to its last component.
    """
    path = Path(os.path.realpath(Path(name).parent), Path(name).name)
    if path.suffix == ".py":
        with suppress(OSError):
            return f"{path.name}#{_compute_digest(path.read_bytes())}"
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name
