"""Imports the user's code, and finds the operators that it registers."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opconform.adapters.operator_selection import (
    ImportedModule,
    ImportSummary,
    OperatorSelection,
    filter_by_globs,
    get_namespace,
    is_registered_name,
    matches_operator,
    remove_excluded_operators,
    split_source,
)
from opconform.adapters.torch.ops import devices
from opconform.adapters.torch.ops.callables import discovery
from opconform.adapters.torch.ops.callables.discovery import PlainCallable
from opconform.adapters.torch.ops.handles import get_overload
from opconform.adapters.torch.ops.sources import Source, import_source
from opconform.reports.errors import UsageError

_KERNELBENCH_SOLUTION = "ModelNew"
generated_autograd_operators: set[str] = set()
"""The operators whose autograd kernel is from `register_autograd`, and so only redispatches."""


class LoadedOperators(NamedTuple):
    operators: list[str]
    files: set[str]
    """The source files of the selected modules."""
    import_lines: list[str]
    """The lines of a reproducer that import the same modules."""
    imports: ImportSummary
    callables: dict[str, PlainCallable]
    """Those of `operators` that are not registered."""
    default_reference: str
    """The reference that a KernelBench file contains, in the form of `--reference`."""


class _Importer:
    """Imports sources, and collects what each registers or names."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._dispatch_key = devices.find_dispatch_key(device) or devices.PRIVATE_KEY
        self.initial_operators = _list_operators()
        self.modules: list[ImportedModule] = []
        self.import_lines: list[str] = []
        self.files: set[str] = set()
        self.callables: dict[str, PlainCallable] = {}
        self.named_operators: list[str] = []
        """The operators that a `MODULE_OR_FILE:GLOB` selects, registered or not."""
        self.selects_registered = False
        """A source without a glob selects the operators that the imports register."""
        self.default_reference = ""

    def list_device_operators(self) -> frozenset[str]:
        """Return the operators with a kernel for the device, or none if that is the CPU."""
        if self._dispatch_key == "CPU":
            return frozenset()
        return devices.list_kernel_operators(self._dispatch_key)

    def add_source(self, argument: str, pytorch_operators: set[str]) -> None:
        previous_operators = _list_operators()
        user_operators = previous_operators - self.initial_operators
        kernels = _describe_kernels(user_operators)
        location, glob = split_source(argument)
        device_operators, was_imported = self.list_device_operators(), location in sys.modules
        device_state = _describe_device(self._device)
        source = import_source(location, is_python=bool(glob))
        operators = _list_operators() - previous_operators
        # `import torch` has already imported a backend that has an entry point.
        if was_imported and not self.modules and self._dispatch_key == devices.PRIVATE_KEY:
            device_operators = frozenset()
        operators |= self.list_device_operators() - device_operators
        has_registrations = (
            bool(operators - pytorch_operators)
            or kernels != _describe_kernels(user_operators)
            or device_state != _describe_device(self._device)
        )
        if not (glob or has_registrations) and hasattr(source.module, _KERNELBENCH_SOLUTION):
            glob = _KERNELBENCH_SOLUTION
        if glob == _KERNELBENCH_SOLUTION and hasattr(source.module, "Model"):
            self.default_reference = f"{location}:Model"
        if glob:
            operators, has_registrations = frozenset(self._select_callables(source, glob)), True
        self.selects_registered |= not glob
        self.import_lines += [line for line in source.lines if line not in self.import_lines]
        self.files.add(source.file)
        path = os.path.realpath(source.file)
        self.modules.append(
            ImportedModule(argument, source.name, path, operators, has_registrations)
        )

    def _select_callables(self, source: Source, glob: str) -> list[str]:
        names = []
        for path, value in discovery.select_attributes(source, glob).items():
            if registered_names := discovery.get_registered_names(value):
                names += registered_names
            else:
                operator = discovery.create_callable(source, path, value)
                self.callables[operator.name] = operator
                names.append(operator.name)
        self.named_operators += names
        return names


@cache
def load_operators(selection: OperatorSelection) -> LoadedOperators:
    """Import the modules of `selection`, and return the operators that it selects."""
    importer, earlier_modules = _Importer(selection.device), set(sys.modules)
    initial_operators = importer.initial_operators
    sys.path.append(str(Path.cwd()))
    with (
        _record_pytorch_definitions(selection.modules) as pytorch_operators,
        record_generated_autograd(),
    ):
        for argument in selection.modules:
            importer.add_source(argument, pytorch_operators)
    device = devices.resolve_device(selection.device)
    all_operators = sorted(_list_operators())
    new_operators = [name for name in all_operators if name not in initial_operators]
    source_operators = {name for module in importer.modules for name in module.operators}
    device_operators = source_operators & importer.list_device_operators() & initial_operators
    has_filter = bool(selection.globs or selection.tags)
    is_backend = bool(device_operators) or (device != "cpu" and not new_operators)
    unimplemented: set[str] = set()
    names = [*importer.named_operators]
    if selection.namespaces:
        names += _list_namespace_members(selection.namespaces, all_operators, new_operators)
    elif importer.selects_registered:
        registered = {*new_operators, *device_operators} - pytorch_operators
        builtins = {name for name in initial_operators if get_namespace(name) == "aten"}
        if is_backend and has_filter:
            registered |= builtins
        elif is_backend:
            unimplemented = builtins - importer.list_device_operators()
        if not registered:
            raise UsageError(f"importing it registers no operator: {_get_selection_hint(device)}")
        names += sorted(registered)
    elif not selection.modules:
        names = all_operators if has_filter else sorted(importer.list_device_operators())
    names = [*dict.fromkeys(names)]
    names = remove_excluded_operators(_filter_operators(names, selection), names, selection)
    imported_modules = [sys.modules[name] for name in sys.modules.keys() - earlier_modules]
    files = [
        *importer.files,
        *(getattr(module, "__dict__", {}).get("__file__") for module in imported_modules),
    ]
    # A name stays in the dispatcher if only its kernel is still registered.
    existing = [name for name in all_operators if name in initial_operators or _has_schema(name)]
    for operator in importer.callables.values():
        existing += discovery.list_sibling_names(operator)
    imports = ImportSummary(
        importer.modules,
        frozenset(existing) - unimplemented,  # a baseline then shows a kernel that was removed
        frozenset(os.path.realpath(file) for file in files if isinstance(file, str)),
        {name: _list_tags(name) for name in names},
        default_source="torch",
        closed_namespaces=frozenset(() if unimplemented else {"aten"}),
    )
    callables = {name: importer.callables[name] for name in names if name in importer.callables}
    return LoadedOperators(
        names, importer.files, importer.import_lines, imports, callables, importer.default_reference
    )


def _describe_device(device: str) -> tuple[str, bool]:
    """Describe what setting up `device` changes: its name exists, and it has a module."""
    return devices.find_dispatch_key(device), hasattr(torch, devices.get_device_type(device))


def _get_selection_hint(device: str) -> str:
    if device == "cpu" and devices.list_kernel_operators(devices.PRIVATE_KEY):
        return f"add --device {torch._C._get_privateuse1_backend_name()} to check its kernels"
    return (
        "name its functions or classes as SOURCE:NAME, "
        "or add --namespace for operators that exist already"
    )


def _list_namespace_members(
    namespaces: Iterable[str], all_operators: list[str], new_operators: list[str]
) -> Iterator[str]:
    for namespace in namespaces:
        if not (members := [name for name in all_operators if name.startswith(f"{namespace}::")]):
            new_namespaces = ", ".join(sorted(set(map(get_namespace, new_operators))))
            hint = (
                f"the import registered {new_namespaces}"
                if new_namespaces
                else "name what registers it"
            )
            raise UsageError(f"no operator is in the namespace {namespace!r}: {hint}")
        yield from members


def _list_tags(name: str) -> list[str]:
    return sorted(tag.name for tag in get_overload(name).tags) if is_registered_name(name) else []


def _list_operators() -> frozenset[str]:
    return frozenset(torch._C._dispatch_get_all_op_names())


def _describe_kernels(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Describe the kernels of the operators `names`, in order to detect a new registration.

    `custom_op` keeps its fake kernel and its backward outside the dispatcher.
    """
    definitions = torch._library.custom_ops.OPDEFS
    return {
        name: (torch._C._dispatch_dump(name), repr(getattr(definitions.get(name), "__dict__", "")))
        for name in names
    }


def _filter_operators(names: list[str], selection: OperatorSelection) -> list[str]:
    """Return the `names` that have a schema and match the globs and tags of `selection`."""
    names = filter_by_globs(names, selection.globs)
    for tag in selection.tags:
        if tag not in torch.Tag.__members__:
            raise UsageError(
                f"PyTorch has no tag {tag!r}; it has {', '.join(torch.Tag.__members__)}"
            )

    if not (names := [name for name in names if not is_registered_name(name) or _has_schema(name)]):
        raise UsageError("none of the operators has a schema")
    if selection.tags:
        tags = {name: set(_list_tags(name)) for name in names}
        for tag in selection.tags:
            if not any(tag in operator_tags for operator_tags in tags.values()):
                raise UsageError(f"none of the operators has the tag {tag}")
        names = [name for name in names if not tags[name].isdisjoint(selection.tags)]
    for glob in selection.globs:
        if not any(matches_operator(name, glob) for name in names):
            requirement = f"the tag {' or '.join(selection.tags)}" if selection.tags else "a schema"
            raise UsageError(f"no operator that matches {glob!r} has {requirement}")
    return names


def _has_schema(name: str) -> bool:
    """Return whether `name` is defined. A kernel can be registered for an undefined name."""
    try:
        get_overload(name)
    except AttributeError:
        return False
    return True


@contextmanager
def _record_pytorch_definitions(user_modules: tuple[str, ...]) -> Iterator[set[str]]:
    """Yield the set of operators that PyTorch's own modules define inside the context.

    A user's module may import such a module, for example the compiler. `user_modules` are exempt.
    """
    operators: set[str] = set()
    define = torch.library.Library.define
    user_prefixes = tuple(f"{module}." for module in user_modules)

    def define_and_record(library: Any, schema: str, *arguments: Any, **keywords: Any) -> Any:
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        importer = f"{frame.f_globals.get('__name__')}."
        if importer.startswith("torch.") and not importer.startswith(user_prefixes):
            name = schema.partition("(")[0].rpartition("::")[2].strip()
            operators.add(f"{library.ns}::{name}")
        return define(library, schema, *arguments, **keywords)

    torch.library.Library.define = define_and_record
    try:
        yield operators
    finally:
        torch.library.Library.define = define


@contextmanager
def record_generated_autograd() -> Iterator[None]:
    """Add to `generated_autograd_operators` those that are registered inside the context."""
    autograd = torch._library.autograd
    make_kernel = autograd.make_autograd_impl

    def make_and_record(operator: Any, *arguments: Any, **keywords: Any) -> Any:
        generated_autograd_operators.add(operator.name())
        return make_kernel(operator, *arguments, **keywords)

    autograd.make_autograd_impl = make_and_record
    try:
        yield
    finally:
        autograd.make_autograd_impl = make_kernel
