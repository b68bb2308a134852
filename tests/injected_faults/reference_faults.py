"""A target that is a copy of the reference implementation with one injected fault.

Select the fault by its name in `FAULTS`, with `-o fault=NAME`.
"""

import importlib.util
import sys
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path

from injected_faults import (
    allowlist_faults,
    concurrency_faults,
    dispatch_faults,
    dlpack_faults,
    function_faults,
    opset_faults,
    schema_faults,
    tensor_faults,
)

from opconform import reference_impl
from opconform.adapters.reference import ReferenceTarget

FAULTS = {
    **schema_faults.FAULTS,
    **dispatch_faults.FAULTS,
    **function_faults.FAULTS,
    **concurrency_faults.FAULTS,
    **tensor_faults.FAULTS,
    **dlpack_faults.FAULTS,
    **opset_faults.FAULTS,
    **allowlist_faults.FAULTS,
}
PACKAGE_NAME = "changed_reference"
SOURCE_DIRECTORY = Path(reference_impl.__file__).parent


@cache
def compile_source(source, module_name):
    return compile(source, module_name, "exec")


def import_faulty_copy(fault):
    """Import a new copy of `reference_impl` with `fault` applied, and return the package."""
    faulty_path = SOURCE_DIRECTORY / fault.file
    match_count = faulty_path.read_text().count(fault.old_text)
    assert match_count == 1, f"{fault.old_text!r} occurs {match_count} times in {fault.file}"

    class Loader(SourceFileLoader):
        def get_code(self, name):
            source = Path(self.path).read_text()
            if Path(self.path) == faulty_path:
                source = source.replace(fault.old_text, fault.new_text)
            return compile_source(source, name)

    class Finder:
        def find_spec(self, name, *_):
            package, *parts = name.split(".")
            if package != PACKAGE_NAME:
                return None
            path = SOURCE_DIRECTORY.joinpath(*parts)
            path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
            return importlib.util.spec_from_file_location(
                name, path, loader=Loader(name, str(path))
            )

    for name in list(sys.modules):
        if name.partition(".")[0] == PACKAGE_NAME:
            del sys.modules[name]
    finder = Finder()
    sys.meta_path.insert(0, finder)
    try:
        return importlib.import_module(PACKAGE_NAME)
    finally:
        sys.meta_path.remove(finder)


class ChangedReference(ReferenceTarget):
    name = "changed"

    def __init__(self, fault):
        injected_fault = FAULTS[fault]
        super().__init__(
            import_faulty_copy(injected_fault),
            tensor_dialect=reference_impl.TensorDialect(**injected_fault.tensor_dialect or {}),
            opset_dialect=reference_impl.OpsetDialect(**injected_fault.opset_dialect or {}),
        )
