"""Imports one source that the user names: a module, a Python file or a shared library."""

import importlib
import importlib.util
import keyword
import runpy
import sys
import zlib
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from opconform.adapters.operator_selection import LIBRARY_SUFFIXES, is_file_name
from opconform.reports.errors import UsageError

_RUN_NAME = "<run_path>"


class Source(NamedTuple):
    name: str
    file: str
    lines: list[str]
    """The lines of a reproducer that import it."""
    module: ModuleType | None
    """None for a shared library that only registers operators."""
    expression: str = ""
    """Evaluates to `module` after `lines`."""


def import_source(location: str, is_python: bool = False) -> Source:
    """Import the module or file at `location`. With `is_python`, a library is an extension."""
    sys.argv = [location]
    try:
        return (
            _import_file(location, is_python)
            if is_file_name(location)
            else _import_module(location)
        )
    except SystemExit as error:
        raise UsageError(f"{location} exits on import, with {error.code!r}") from None


def _import_module(name: str, path_line: str = "") -> Source:
    module = importlib.import_module(name)
    file = getattr(module, "__file__", None) or ""
    # The reproducer may be run from another directory.
    if (
        not path_line
        and file
        and Path(file).is_relative_to(Path.cwd())
        and "site-packages" not in file
    ):
        path_line = f"sys.path.append({str(Path.cwd())!r})"
    is_plain = all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split("."))
    lookup = f"importlib.import_module({name!r})"
    lines = [*filter(None, [path_line]), f"import {name}" if is_plain else lookup]
    # A package may have replaced the attribute of a submodule with a function of the same name.
    is_reachable = is_plain and _resolve_attributes(name) is module
    return Source(name, file, lines, module, name if is_reachable else lookup)


def _resolve_attributes(dotted_name: str) -> object:
    package, *attributes = dotted_name.split(".")
    value: object = sys.modules[package]
    for attribute in attributes:
        value = getattr(value, attribute, None)
    return value


@cache
def _import_file(location: str, is_python: bool) -> Source:
    path = Path(location).resolve()
    is_library = path.suffix in LIBRARY_SUFFIXES or ".so." in path.name
    stem = path.name.partition(".")[0]
    if is_library and not is_python:
        torch.ops.load_library(str(path))
        return Source(stem, str(path), [f"torch.ops.load_library({str(path)!r})"], None)
    path = path.parent if path.name == "__init__.py" else path
    root, parts = path.parent, [stem if is_library else path.name.removesuffix(".py")]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    # Under its own name, so that a file of examples which imports it gets the same module.
    sys.path.insert(0, str(root))
    name, path_line = ".".join(parts), f"sys.path.insert(0, {str(root)!r})"
    spec = importlib.util.find_spec(name) if "." not in parts[-1] else None
    if (
        path.is_dir()
        or is_library
        or (spec and spec.origin and Path(spec.origin).resolve() == path)
    ):
        return _import_module(name, path_line)
    # Another module has this name, or the name is not importable.
    sys.modules[f"operators of {path}"] = module = ModuleType(_RUN_NAME)
    vars(module).update(runpy.run_path(str(path), run_name=_RUN_NAME))
    variable = f"operators_{zlib.crc32(bytes(path)):x}"
    lines = [path_line, f"{variable} = runpy.run_path({str(path)!r})"]
    return Source(name, str(path), lines, module, f"types.SimpleNamespace(**{variable})")
