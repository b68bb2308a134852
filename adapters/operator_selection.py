"""The operators that a run selects, and a summary of what importing their sources registered."""

import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from opconform.reports.errors import UsageError
from opconform.reports.model import Implementation

DEFAULT_RUNTIME = "torch"
LIBRARY_SUFFIXES = (".so", ".dylib")
_MAX_LISTED_OPERATORS = 5
_ATTRIBUTE_PREFIX = "torch.ops."
_DEFAULT_OVERLOAD = ".default"


class OperatorSelection(Struct, frozen=True):
    """The arguments of `opconform ops` that choose a backend and its operators."""

    modules: tuple[str, ...] = ()
    """The sources: names of modules, and paths of Python files and shared libraries."""
    namespaces: tuple[str, ...] = ()
    globs: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    device: str = "cpu"
    examples: tuple[str, ...] = ()
    runtime: str = DEFAULT_RUNTIME
    """The name of the backend's target, in any form that `opconform run` takes."""
    options: tuple[tuple[str, str], ...] = ()
    """The keyword arguments of the backend's adapter."""
    excluded_globs: tuple[str, ...] = ()
    reference: str = ""
    """`MODULE_OR_FILE[:NAME]`, the plain implementation with which results are compared."""
    lists_only: bool = False
    """The operators are only described, so none is called to complete its schema."""

    @property
    def spec(self) -> str:
        """The command-line form. It omits the examples, and the options, which may be secret."""
        words = [*self.modules]
        if self.runtime != DEFAULT_RUNTIME:
            words.append(f"--runtime={self.runtime}")
        words += [f"--namespace={namespace}" for namespace in self.namespaces]
        words += [f"--op={glob}" for glob in self.globs]
        words += [f"--exclude={glob}" for glob in self.excluded_globs]
        words += [f"--tag={tag}" for tag in self.tags]
        if self.device != "cpu":
            words.append(f"--device={self.device}")
        if self.reference:
            words.append(f"--reference={self.reference}")
        return shlex.join(words)

    @property
    def input_names(self) -> list[str]:
        """The arguments that may name a file, which no report may overwrite."""
        option_values = [value for _, value in self.options]
        sources = [split_source(source)[0] for source in (*self.modules, self.reference)]
        return [self.runtime, *filter(None, sources), *self.examples, *option_values]

    def excludes_operator(self, operator: str) -> bool:
        return any(matches_operator(operator, glob) for glob in self.excluded_globs)

    def selects_operator(self, operator: str) -> bool:
        return (
            (not self.namespaces or get_namespace(operator) in self.namespaces)
            and (not self.globs or any(matches_operator(operator, glob) for glob in self.globs))
            and not self.excludes_operator(operator)
        )

    def check_files(self) -> None:
        """Raise `UsageError` if a source file or a file of examples does not exist."""
        sources = [split_source(source)[0] for source in (*self.modules, self.reference)]
        for name in (*filter(is_file_name, sources), *self.examples):
            if not Path(name).exists():
                raise UsageError(f"there is no file {name}")


class ImportedModule(Struct, frozen=True):
    """One of `OperatorSelection.modules`, after its import."""

    argument: str
    name: str
    file: str
    operators: frozenset[str]
    """The operators that its import added, so none that an earlier module had registered."""
    has_registrations: bool
    """Its import added an operator, or a kernel for an operator of an earlier module."""

    @property
    def is_installed(self) -> bool:
        return not {"site-packages", "dist-packages"}.isdisjoint(Path(self.file).parts)


class ImportSummary(Struct, frozen=True):
    modules: list[ImportedModule]
    """Empty for a backend that does not attribute its operators to modules."""
    registered: frozenset[str]
    """Every operator of the backend, selected or not."""
    files: frozenset[str]
    """The real paths of `modules`, and of every Python module that they imported."""
    tags: dict[str, list[str]]
    """By name, the tags of each selected operator."""
    default_source: str
    """The source that a baseline records for an operator that none of `modules` registered."""
    closed_namespaces: frozenset[str] = frozenset()
    """The namespaces to which no module can add an operator."""
    libraries: dict[str, str] = {}
    """By name, the version of each library under test that has one."""
    implementations: dict[str, Implementation] = {}
    """On a device other than the CPU, what runs each selected operator."""


def parse_spec(spec: str) -> OperatorSelection:
    """Recover the modules, the device and the runtime from an `OperatorSelection.spec`."""
    try:
        words = shlex.split(spec)
    except ValueError as error:
        raise UsageError(f"the operator selection {spec!r} is invalid: {error}") from None
    flags = dict(word.partition("=")[::2] for word in words if word.startswith("--"))
    return OperatorSelection(
        modules=tuple(word for word in words if not word.startswith("--")),
        device=flags.get("--device", "cpu"),
        runtime=flags.get("--runtime", DEFAULT_RUNTIME),
        reference=flags.get("--reference", ""),
    )


def get_namespace(operator: str) -> str:
    """Return the namespace of a registered `operator`, or the module of a plain callable."""
    return operator.partition("::" if is_registered_name(operator) else ":")[0]


def is_registered_name(operator: str) -> bool:
    return "::" in operator


def split_source(source: str) -> tuple[str, str]:
    """Split `MODULE_OR_FILE[:GLOB]` into its two parts. The second is empty if it is absent."""
    module, colon, glob = source.rpartition(":")
    return (module, glob) if colon and "/" not in glob and not is_file_name(glob) else (source, "")


def matches_operator(operator: str, glob: str) -> bool:
    """Return whether `operator` matches `glob`, which may omit the namespace and the overload.

    `glob` may be spelled as in a reproducer: `torch.ops.mine.total.default`, or a suffix of that.
    """
    if not is_registered_name(operator):
        return fnmatchcase(operator if ":" in glob else operator.partition(":")[2], glob)
    namespace, separator, name = operator.partition("::")
    if "::" not in glob:
        attribute_path = glob.removeprefix(_ATTRIBUTE_PREFIX).removeprefix(f"{namespace}.")
        has_namespace = attribute_path != glob.removeprefix(_ATTRIBUTE_PREFIX)
        if has_namespace and matches_operator(operator, f"{namespace}::{attribute_path}"):
            return True
    prefix = namespace + separator if "::" in glob else ""
    if glob.endswith(_DEFAULT_OVERLOAD) and "." not in name:
        return fnmatchcase(prefix + name + _DEFAULT_OVERLOAD, glob)
    return fnmatchcase(prefix + name, glob) or fnmatchcase(prefix + name.partition(".")[0], glob)


def filter_by_globs(operators: Sequence[str], globs: Sequence[str]) -> list[str]:
    """Return the `operators` that match any of `globs`, or all of them if `globs` is empty.

    Raise `UsageError` for a glob without a match.
    """
    for glob in globs:
        if not any(matches_operator(name, glob) for name in operators):
            sample = ", ".join(operators[:_MAX_LISTED_OPERATORS])
            ellipsis = ", ..." if len(operators) > _MAX_LISTED_OPERATORS else ""
            raise UsageError(f"no operator matches {glob!r}; there are {sample}{ellipsis}")
    return [
        name
        for name in operators
        if not globs or any(matches_operator(name, glob) for glob in globs)
    ]


def remove_excluded_operators(
    selected: Sequence[str], available: Sequence[str], selection: OperatorSelection
) -> list[str]:
    """Return the `selected` operators that `selection` does not exclude.

    Raise `UsageError` if none is left, or if an excluded glob matches none of `available`.
    """
    try:
        filter_by_globs(available, selection.excluded_globs)
    except UsageError as error:
        raise UsageError(f"--exclude: {error}") from None
    remaining = [name for name in selected if not selection.excludes_operator(name)]
    if selected and not remaining:
        raise UsageError("--exclude matches every selected operator")
    return remaining


def select_operators(names: Sequence[str], selection: OperatorSelection) -> list[str]:
    """Return the `names` that the namespaces, globs and exclusions of `selection` select."""
    if namespaces := selection.namespaces:
        available = sorted({*map(get_namespace, names)})
        if missing := [namespace for namespace in namespaces if namespace not in available]:
            raise UsageError(
                f"no operator is in the namespace {missing[0]!r}: "
                f"the namespaces are {', '.join(available)}"
            )
        names = [name for name in names if get_namespace(name) in namespaces]
    return remove_excluded_operators(filter_by_globs(names, selection.globs), names, selection)


def is_file_name(module: str) -> bool:
    return module.endswith((".py", *LIBRARY_SUFFIXES)) or "/" in module or ".so." in module
