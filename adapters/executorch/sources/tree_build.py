"""Compile the runtime and the selected portable kernels of an ExecuTorch checkout."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opconform.adapters import native
from opconform.adapters.executorch.package import SANITIZER_FLAGS, Package, get_header_flags
from opconform.adapters.executorch.sources.declarations import Entry
from opconform.adapters.executorch.sources.tree_layout import SourceTree

_BOXING_HEADER = Path(__file__).with_name("boxing.h")
_BOXED_PARAMETERS = "(opconform::KernelRuntimeContext& context, opconform::Stack stack)"


def build_runtime(tree: SourceTree, is_sanitized: bool) -> Package:
    """Return a package whose headers are those of `tree`, and whose library is built from it."""
    flags = _get_compile_flags(tree, is_sanitized)
    objects = _build_objects(tree.list_runtime_sources(), flags)
    empty_source = native.write_cached_source("libexecutorch", "")
    link_flags = [*flags, *objects, "-Wl,-soname,libexecutorch.so"]
    library = native.build_shared_library(empty_source, link_flags)
    links = {"include/executorch": tree.root, "lib/libexecutorch.so": library}
    directory = native.create_link_directory("package", links)
    return Package(directory, source_tree=tree.root, is_sanitized=is_sanitized)


def build_kernels(tree: SourceTree, entries: Sequence[Entry], package: Package) -> Path:
    """Return a library that registers the kernels of `entries` in the runtime of `package`.

    Each source file has one object, whichever of its kernels are selected.
    """
    sources = tree.find_dependencies(map(tree.find_definition, entries))
    units = [_write_translation_unit(tree, source) for source in sources]
    # Otherwise the inline functions of another library could replace the tree's.
    flags = [*_get_compile_flags(tree, package.is_sanitized), "-fvisibility=hidden"]
    objects = _build_objects(units, flags)
    registration = native.write_cached_source("portable_kernels", _format_registration(entries))
    link_flags = [*flags, *objects, "-Wl,--no-undefined", *package.get_link_flags()]
    return native.build_shared_library(registration, link_flags)


def _get_compile_flags(tree: SourceTree, is_sanitized: bool) -> list[str]:
    # The sources include <executorch/...>, whatever the name of their directory.
    include_directory = native.create_link_directory("include", {"executorch": tree.root})
    return [
        *get_header_flags(include_directory),
        "-DNDEBUG",  # as in the wheel: ET_DCHECK is not a kernel's validation
        *(SANITIZER_FLAGS if is_sanitized else ()),
    ]


def _build_objects(sources: Sequence[Path], flags: Sequence[str]) -> list[str]:
    """Compile `sources` in parallel. The first error cancels those that have not started."""
    has_affinity = hasattr(os, "sched_getaffinity")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)) if has_affinity else None) as executor:
        return list(executor.map(lambda source: str(native.build_object(source, flags)), sources))


def _write_translation_unit(tree: SourceTree, source: Path) -> Path:
    """Return a file that includes `source` and boxes its kernels, or `source` if it has none."""
    if not (functions := tree.list_functions(source)):
        return source
    lines = [f"#include <executorch/{source.relative_to(tree.root)}>", _format_boxing_include()]
    lines += [
        f"{_format_boxed_signature(name)} {{ opconform::call_unboxed(&::{name}, context, stack); }}"
        for name in functions
    ]
    return native.write_cached_source(source.stem, "\n".join(lines) + "\n")


def _format_registration(entries: Sequence[Entry]) -> str:
    lines = [_format_boxing_include()]
    lines += [f"{_format_boxed_signature(entry.function_name)};" for entry in entries]
    lines.append("static const opconform::Kernel kernels[] = {")
    lines += [
        f"  opconform::Kernel({json.dumps(entry.name)}, {_get_boxed_name(entry.function_name)}),"
        for entry in entries
    ]
    lines += ["};", "static auto status = executorch::runtime::register_kernels(kernels);"]
    return "\n".join(lines) + "\n"


def _format_boxing_include() -> str:
    return f'#include "{_BOXING_HEADER.resolve()}"'


def _format_boxed_signature(function_name: str) -> str:
    return f"void {_get_boxed_name(function_name)}{_BOXED_PARAMETERS}"


def _get_boxed_name(function_name: str) -> str:
    return f"call_{function_name.replace('::', '_')}"
