"""The target registry, which resolves a spec to the factory of an adapter.

A spec is a target as it is given on the command line: the name of a built-in target or a plugin,
`module:Name`, `file.py[:Name]` or `exec:COMMAND`.
"""

import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from opconform.adapters.checked import CheckedAdapter
from opconform.adapters.releases import ReleaseRange, get_installed_version
from opconform.conformance.methods import Dialects, get_contract_methods
from opconform.conformance.schema.examples import ParseExample
from opconform.reports.errors import UsageError, suggest_name
from opconform.reports.model import TargetInfo

ENTRY_POINT_GROUP = "opconform.targets"
EXEC_PREFIX = "exec:"
BASELINE_DIRECTORY = Path(__file__).parent / "baselines"
_SCHEMA_CORPUS_MODULE = "opconform.adapters.torch.schema_corpus"


class BuiltInTarget(Struct, frozen=True, kw_only=True):
    """A registry entry. It names code as `module:Name`, so that no runtime is imported early."""

    adapter: str
    modules: str
    """The modules that must be installed, separated by spaces."""
    install_command: str = ""
    releases: ReleaseRange | None = None
    options: tuple[str, ...] = ()
    environment_reader: str | None = None
    """Names a function that maps the options to the environment variables of its workers."""
    version_reader: str | None = None
    """Names a function that maps the options to the version of the runtime that they select."""
    backend_factory: str | None = None
    """Names the `BackendFactory` class of its operator backend, if it has one."""
    backend_options: tuple[str, ...] = ()
    """The options that only its operator backend takes."""

    def get_version(self, options: Mapping[str, str]) -> str:
        if self.version_reader:
            return str(resolve_name(self.version_reader)(options))
        return get_installed_version(self.modules.split()[0])

    @property
    def is_installed(self) -> bool:
        try:
            module_specs = [*map(importlib.util.find_spec, self.modules.split())]
        except ModuleNotFoundError:
            return False
        return all(module_spec and module_spec.origin for module_spec in module_specs)


BUILT_IN_TARGETS = {
    "reference": BuiltInTarget(
        adapter="opconform.adapters.reference:ReferenceTarget", modules="opconform"
    ),
    "numpy": BuiltInTarget(
        adapter="opconform.adapters.numpy.target:NumPyTarget",
        modules="numpy",
        install_command="pip install numpy",
        releases=ReleaseRange("2.1", "2.4"),
    ),
    "executorch": BuiltInTarget(
        adapter="opconform.adapters.executorch.target:ExecuTorchTarget",
        modules="executorch.version",
        # Only its headers and its library are used, and its dependencies come to 3 GB.
        install_command="pip install --no-deps executorch",
        releases=ReleaseRange("0.5", "1.6"),
        options=("root", "sanitize"),
        environment_reader="opconform.adapters.executorch.package:get_worker_environment",
        version_reader="opconform.adapters.executorch.package:get_selected_version",
        backend_factory="opconform.adapters.executorch.ops.factory:ExecuTorchBackendFactory",
        backend_options=("assertions",),
    ),
    "onnx": BuiltInTarget(
        adapter="opconform.adapters.onnx.target:OnnxTarget",
        modules="onnx",
        install_command="pip install onnx",
        releases=ReleaseRange("1.17", "1.24"),
    ),
    "onnxruntime": BuiltInTarget(
        adapter="opconform.adapters.onnxruntime.target:OnnxRuntimeTarget",
        modules="onnxruntime onnx",
        install_command="pip install onnxruntime onnx",
        releases=ReleaseRange("1.21", "1.32"),
        options=("source",),
        backend_factory="opconform.adapters.onnxruntime.ops.factory:OnnxRuntimeBackendFactory",
    ),
    "torch": BuiltInTarget(
        adapter="opconform.adapters.torch.target:TorchTarget",
        modules="torch",
        install_command="pip install torch",
        releases=ReleaseRange("2.8", "2.14"),
        backend_factory="opconform.adapters.torch.ops.factory:TorchBackendFactory",
    ),
}
_SOURCE_TREE_TARGETS = {
    "onnxruntime": BuiltInTarget(
        adapter="opconform.adapters.onnxruntime.layers.target:SourceTreeTarget",
        modules="opconform",
        version_reader="opconform.adapters.onnxruntime.layers.source_tree:read_tree_version",
        releases=BUILT_IN_TARGETS["onnxruntime"].releases,
    ),
}
"""The entries that replace those of `BUILT_IN_TARGETS` under `-o source=DIRECTORY`."""


class ResolvedTarget(Struct, frozen=True):
    """A spec, and the location of its adapter.

    Only `import_target`, in a child process, imports the adapter.
    """

    spec: str
    location: str
    """`module:Name`, or the absolute path of a file with an optional `:Name`."""
    options: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_spec(cls, spec: str, options: tuple[tuple[str, str], ...] = ()) -> "ResolvedTarget":
        """Resolve `spec`. A built-in target takes only those `options` that it knows."""
        if spec.startswith(EXEC_PREFIX):
            return cls(spec, "")
        if spec not in BUILT_IN_TARGETS:
            return cls(spec, _locate_adapter(spec), options)
        built_in = BUILT_IN_TARGETS[spec]
        known_options = tuple([(key, value) for key, value in options if key in built_in.options])
        if "source" in dict(known_options):
            built_in = _SOURCE_TREE_TARGETS[spec]
        # `-o root=DIRECTORY` selects a copy of ExecuTorch, which need not be installed.
        if not (built_in.is_installed or "root" in dict(known_options)):
            raise UsageError(f"{spec} is not installed here: run `{built_in.install_command}`")
        if built_in.releases:
            built_in.releases.require_supported(spec, built_in.get_version(dict(known_options)))
        return cls(spec, built_in.adapter, known_options)

    @property
    def is_third_party_adapter(self) -> bool:
        """Whether it is a Python adapter that is not built in."""
        return not (self.spec in BUILT_IN_TARGETS or self.spec.startswith(EXEC_PREFIX))

    @property
    def can_restart(self) -> bool:
        """Whether the target has `restart`, so that one worker may run several work items."""
        return self.spec.startswith(EXEC_PREFIX)

    @property
    def is_third_party(self) -> bool:
        """Whether the user maintains it, as a Python adapter or as a wire server."""
        return self.spec not in BUILT_IN_TARGETS

    @property
    def default_dialects(self) -> dict[str, Struct]:
        """By attribute name, the dialects in which triage may suggest a change."""
        return asdict(Dialects()) if self.is_third_party else {}

    def get_environment(self) -> dict[str, str]:
        built_in = BUILT_IN_TARGETS.get(self.spec)
        if not (built_in and built_in.environment_reader):
            return {}
        environment: dict[str, str] = resolve_name(built_in.environment_reader)(dict(self.options))
        return environment

    def import_target(self) -> Callable[[], Any]:
        create_adapter = self.import_adapter()
        if not self.is_third_party_adapter:
            return create_adapter
        get_contract_methods()  # once, before workers are forked
        return lambda: CheckedAdapter(create_adapter())

    def import_adapter(self, **keywords: Any) -> Callable[[], Any]:
        """Import the adapter, and return a function that creates it without validation.

        Its arguments are `options` and `keywords`.
        """
        if self.spec.startswith(EXEC_PREFIX):
            from opconform.adapters.wire.loading import load_wire_target

            return load_wire_target(self.spec.removeprefix(EXEC_PREFIX))
        path, attribute = _split_file_location(self.location)
        if path:
            factory = _get_adapter_factory(_import_file(Path(path)), attribute)
        else:
            sys.path.append(str(Path.cwd()))
            factory = resolve_name(self.location)
        if not callable(factory):
            raise UsageError("name the adapter's class, or a function that makes it")
        arguments = dict(self.options) | keywords
        try:
            inspect.signature(factory).bind(**arguments)
        except TypeError as error:
            names = " or ".join(["its options (-o KEY=VALUE)", *keywords])
            raise UsageError(f"{names} are wrong: {error}") from None
        return partial(factory, **arguments)

    def write_reproducer(self, rule_id: str, cases: list[Any]) -> str:
        return (
            "import opconform\n\n"
            f"cases = {cases!r}\n"
            f"opconform.check_cases({self.spec!r}, {rule_id!r}, cases, {dict(self.options)!r})\n"
        )


def resolve_targets(
    specs: Sequence[str], options: tuple[tuple[str, str], ...]
) -> dict[str, ResolvedTarget]:
    """Resolve each of `specs`. Raise `UsageError` for any of `options` that no target takes."""
    if all(spec in BUILT_IN_TARGETS or spec.startswith(EXEC_PREFIX) for spec in specs):
        known_keys = [
            key
            for spec in specs
            if spec in BUILT_IN_TARGETS
            for key in BUILT_IN_TARGETS[spec].options
        ]
        for key, _ in options:
            if key not in known_keys:
                supported = " and ".join(known_keys) or "none"
                raise UsageError(
                    f"-o {key} is not an option here: {', '.join(specs)} takes {supported}"
                )
    return {spec: ResolvedTarget.from_spec(spec, options) for spec in specs}


def _split_file_location(location: str) -> tuple[str, str]:
    """Split `file.py[:Name]` into its path and attribute. Both are empty for any other form."""
    if location.endswith(".py"):
        return location, ""
    path, _, attribute = location.rpartition(":")
    return (path, attribute) if path.endswith(".py") else ("", "")


def _locate_adapter(spec: str) -> str:
    path, attribute = _split_file_location(spec)
    if path:
        # `Path.is_file` raises `OSError` for a name that is too long.
        if not os.path.isfile(path):  # noqa: PTH113
            raise UsageError(f"there is no file {path}: give the path of your adapter")
        return f"{Path(path).absolute()}:{attribute}"
    if ":" in spec:
        return spec
    plugins = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if spec not in plugins:
        hint = suggest_name(spec, [*BUILT_IN_TARGETS, *plugins], "`opconform targets` lists them")
        raise UsageError(f"unknown target {spec!r}: {hint}")
    return plugins[spec]


def _import_file(path: Path) -> ModuleType:
    # As `python file.py` would, so that the file can import modules from its directory.
    sys.path.insert(0, str(path.parent))
    module_spec = importlib.util.spec_from_file_location(f"opconform_target_{path.stem}", path)
    assert module_spec and module_spec.loader
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(module)
    return module


def _get_adapter_factory(module: ModuleType, attribute: str) -> Any:
    """Return `attribute` of `module` or, if it is empty, the only public class of `module`."""
    class_names = [
        name
        for name, value in vars(module).items()
        if inspect.isclass(value) and value.__module__ == module.__name__ and name[0] != "_"
    ]
    if not attribute and len(class_names) == 1:
        attribute = class_names[0]
    if not hasattr(module, attribute):
        problem = f"it has no {attribute}" if attribute else "name its adapter, as in FILE.py:Name"
        raise UsageError(f"{problem}; its classes are: {', '.join(class_names) or 'none'}")
    return getattr(module, attribute)


def load_schema_corpus() -> list[ParseExample]:
    """Return the schemas of a real runtime, which the schema suite parses."""
    corpus: list[ParseExample] = resolve_name(f"{_SCHEMA_CORPUS_MODULE}:load_corpus")()
    return corpus


def get_schema_corpus_unavailable_reason() -> str | None:
    reason: str | None = resolve_name(f"{_SCHEMA_CORPUS_MODULE}:get_corpus_unavailable_reason")()
    return reason


def has_baseline(name: str) -> bool:
    return name in BUILT_IN_TARGETS and (BASELINE_DIRECTORY / f"{name}.json").exists()


def list_release_warnings(targets: Iterable[TargetInfo]) -> Iterator[str]:
    """Yield a warning for each built-in target whose release is untested.

    An `exec:` target counts as built in if it reports such a name, as `opconform serve torch` does.
    """
    for target in targets:
        may_be_built_in = target.spec in BUILT_IN_TARGETS or target.spec.startswith(EXEC_PREFIX)
        built_in = BUILT_IN_TARGETS.get(target.name) if may_be_built_in else None
        if not (built_in and built_in.releases and target.version):
            continue
        if warning := built_in.releases.get_version_warning(target.name, target.version):
            yield warning
