"""Targets built from modified copies of the reference's code. The oracle is unmodified."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

from opconform import reference_impl
from opconform.adapters.reference import ReferenceTarget
from opconform.reference_impl import DispatchDialect, OpsetDialect, TensorDialect

SOURCE_DIRECTORY = Path(reference_impl.__file__).parent
_PACKAGE = "mutated_reference"

# A target may declare any dialect, so the code behind each field is tested with both values.
DIALECTS = {
    "default": (),
    "opposite": (
        DispatchDialect(
            overrides=False,
            meta_after_implicit=False,
            implicit_conflict_raises=True,
            explicit_disables_implicit=True,
            reserved_fallbacks=frozenset({"Meta"}),
            int_serves_int_likes=False,
            legacy_warns=False,
        ),
        TensorDialect(
            size_bits=32,
            rank_limit=8,
            every_stride_counts=True,
            one_element_shapes_match=False,
            scalar_has_dim=False,
            float8_is_floating=False,
            wide_unsigned_is_integral=False,
            unbound_grows=False,
            generator_state_bytes=16,
        ),
        OpsetDialect(
            newest_registry_wins=False, accepts_future_opsets=True, missing_import_is_newest=True
        ),
    ),
}


def read_sources():
    return {
        str(path.relative_to(SOURCE_DIRECTORY)): path.read_text()
        for path in sorted(SOURCE_DIRECTORY.rglob("*.py"))
    }


def compile_sources(sources):
    return {file: compile(source, file, "exec") for file, source in sources.items()}


def load_package(code_by_file, **initial_globals):
    """Import and return a package of `code_by_file`, with `initial_globals` in every module."""

    class Importer:
        def find_spec(self, name, *_):
            package, *parts = name.split(".")
            if package != _PACKAGE:
                return None
            package_file = "/".join([*parts, "__init__.py"])
            file = package_file if package_file in code_by_file else f"{'/'.join(parts)}.py"
            return ModuleSpec(name, self, origin=file, is_package=file == package_file)

        def create_module(self, spec):
            return None

        def exec_module(self, module):
            vars(module).update(initial_globals)
            exec(code_by_file[module.__spec__.origin], vars(module))

    importer = Importer()
    sys.meta_path.insert(0, importer)
    try:
        return importlib.import_module(_PACKAGE)
    finally:
        sys.meta_path.remove(importer)
        for name in [name for name in sys.modules if name.startswith(_PACKAGE)]:
            del sys.modules[name]


def make_targets(package):
    """Return a target over `package` for each of `DIALECTS`."""
    return {name: ReferenceTarget(package, *dialects) for name, dialects in DIALECTS.items()}


class MutatedReference(ReferenceTarget):
    """The reference with its `file` replaced by the source at `path`, for `opconform run`."""

    name = "mutated"

    def __init__(self, file, path, dialect):
        sources = read_sources() | {file: Path(path).read_text()}
        super().__init__(load_package(compile_sources(sources)), *DIALECTS[dialect])
