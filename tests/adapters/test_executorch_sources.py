"""Kernel libraries and source trees.

The wheel has no source of the runtime, so a tree's kernels are built against the wheel's library
here. With EXECUTORCH_SOURCE set to a checkout, one more test builds the runtime too.
"""

import ctypes
import os
import shutil
from pathlib import Path

import pytest
from paths import ROOT
from soak import soak_only

from opconform.adapters import native
from opconform.adapters.executorch.export.running import build_runner
from opconform.adapters.executorch.package import Package, find_source_tree, get_header_flags
from opconform.adapters.executorch.sources.libraries import resolve_libraries
from opconform.adapters.executorch.sources.loading import resolve_kernels
from opconform.adapters.executorch.sources.tree_build import build_kernels
from opconform.adapters.executorch.sources.tree_layout import SourceTree
from opconform.reports.errors import UsageError

pytestmark = pytest.mark.xdist_group("executorch-sources")

EXAMPLE = ROOT / "examples/executorch_kernels"
EXAMPLE_KERNELS = {"example::divide.out"} | {
    f"aten::{name}.out" for name in ("neg", "abs", "mul", "ceil", "floor", "round")
}
WHEEL = Package.locate(None)
UTILITY = "kernels/portable/cpu/util/count_util"
TREE_FILES = {
    "version.txt": "9.1.0a0\n",
    "runtime/kernel/operator_registry.cpp": "",
    "kernels/portable/functions.yaml": """
- op: first.out
  kernels: [{arg_meta: null, kernel_name: "torch::executor::first_out"}]
- op: unselected.out
  kernels: [{arg_meta: null, kernel_name: "torch::executor::unselected_out"}]
- func: mine::undefined.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)
  kernels: [{arg_meta: null, kernel_name: "torch::executor::undefined_out"}]
""",
    "kernels/portable/cpu/op_first.cpp": f"""
#include <executorch/{UTILITY}.h>
#include <executorch/runtime/kernel/kernel_includes.h>
namespace torch::executor::native {{
// Tensor& undefined_out(KernelRuntimeContext& context) {{
Tensor& first_out(KernelRuntimeContext& context, ArrayRef<std::optional<Tensor>> indices,
                  std::optional<ArrayRef<int64_t>> dims, const Scalar& alpha, Tensor& out) {{
  get_count();
  return out;
}}
}}
""",
    "kernels/portable/cpu/op_unselected.cpp": "void unselected_out(KernelRuntimeContext&) { x; }",
    f"{UTILITY}.h": "int get_count();",
    f"{UTILITY}.cpp": 'int get_count() { return 1; }\nextern "C" {'
    ' [[gnu::visibility("default")]] int read_count() { return get_count(); } }',
}


def resolve_sources(*paths, root=None):
    return resolve_kernels(root, list(map(str, paths)), lambda name: True)


@pytest.fixture(scope="module")
def link_example(tmp_path_factory):
    """Return a function that links the example's object with `flags` into a new directory."""
    example = native.build_object(EXAMPLE / "kernels.cpp", get_header_flags(WHEEL.root / "include"))

    def link_library(*flags, source_text=""):
        source = native.write_cached_source("example", source_text)
        library = native.build_shared_library(source, [str(example), *flags])
        return Path(shutil.copy(library, tmp_path_factory.mktemp("library") / "libkernels.so"))

    return link_library


@pytest.fixture
def tree_root(tmp_path):
    root = tmp_path / "my fork"
    shutil.copytree(WHEEL.root / "include/executorch/runtime", root / "runtime")
    for name, text in TREE_FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_wheel_has_kernels_and_the_schemas_that_aten_lacks():
    sources = resolve_sources(root=str(WHEEL.root))
    assert (sources.package, len(sources.libraries)) == (WHEEL, 2)
    name = "dim_order_ops::_to_dim_order_copy.out"
    assert sources.declarations[name].startswith(f"{name}(Tensor self")
    assert "aten::add.out" not in sources.declarations


def test_library_replaces_the_kernels_of_the_wheel(link_example):
    library = link_example(*WHEEL.get_link_flags())
    sources = resolve_sources(library)
    assert (sources.libraries, sources.kernel_names) == ((library,), EXAMPLE_KERNELS)
    assert "example::divide.out" not in sources.declarations
    explicit = resolve_sources(library, EXAMPLE / "functions.yaml").declarations
    assert "int divisor" in explicit["example::divide.out"]
    shutil.copy(EXAMPLE / "functions.yaml", library.parent)
    assert resolve_sources(library).declarations == explicit


def test_library_that_is_not_linked_with_the_runtime_is_bound_to_it(link_example):
    assert resolve_sources(link_example()).kernel_names == EXAMPLE_KERNELS


def test_kernels_of_a_dependency_are_not_those_of_the_library(link_example):
    flags = ["-Wl,--no-as-needed", *WHEEL.get_link_flags()]
    library = link_example(*flags, "-lexecutorch_kernels_quantized")
    assert resolve_sources(library).kernel_names == EXAMPLE_KERNELS
    with pytest.raises(UsageError, match=r"cannot load .*aten::neg\.out"):
        resolve_sources(link_example(*flags, "-lexecutorch_kernels_optimized"))


def test_ahead_of_time_library_resolves_to_the_kernels_that_it_wraps():
    sources = resolve_sources(WHEEL.root / "kernels/quantized/libquantized_ops_aot_lib.so")
    assert [path.name for path in sources.libraries] == ["libexecutorch_kernels_quantized.so"]
    assert sources.kernel_names <= sources.declarations.keys()


def test_library_with_a_private_registry_is_rejected(link_example):
    registry = """
    #include <executorch/runtime/kernel/operator_registry.h>
    namespace executorch::runtime {
    static size_t num_registered_kernels;
    Error register_kernels(const Span<const Kernel> kernels) {
      num_registered_kernels += kernels.size();
      return Error::Ok;
    }
    }
    """
    flags = ["-fvisibility=hidden", *WHEEL.get_compiler_flags()]
    with pytest.raises(UsageError, match=r"private copy .* -lexecutorch"):
        resolve_sources(link_example(*flags, source_text=registry))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.so", None, "does not exist"),
        (".", None, "-o root="),
        ("text.so", "text", "cannot load"),
        ("libkernels.a", "", "--whole-archive"),
        ("ops.yaml", "a: [", "line 2"),
        ("ops.yaml", "- kernels: []", "`op: NAME` or `func: SCHEMA`"),
    ],
)
def test_bad_source_is_a_usage_error(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        resolve_sources(tmp_path / name)


def test_library_without_kernels_is_rejected():
    with pytest.raises(UsageError, match="registers no kernel"):
        resolve_sources(WHEEL.root / "lib/libexecutorch_threadpool.so")


@soak_only
def test_edit_in_a_tree_rebuilds_one_object(tree_root, tmp_path, monkeypatch):
    def build_first_kernel():
        tree = SourceTree(tree_root)
        return build_kernels(tree, tree.entries[:1], WHEEL)

    monkeypatch.setenv("OPCONFORM_CACHE", str(tmp_path / "cache"))
    library = build_first_kernel()
    assert resolve_libraries(WHEEL, [library]) == {library: {"aten::first.out"}}
    assert build_first_kernel() == library
    objects = {*library.parent.glob("*.o")}
    utility = tree_root / f"{UTILITY}.cpp"
    utility.write_text(utility.read_text().replace("return 1", "return 2"))
    edited_library = build_first_kernel()
    (new_object,) = {*library.parent.glob("*.o")} - objects
    assert new_object.name.startswith("count_util-")
    pid = os.fork()  # loading the library changes the registry of the process
    if not pid:
        try:
            os._exit(ctypes.CDLL(str(edited_library)).read_count())
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 2


def test_errors_in_a_tree_name_the_file_or_the_function(tree_root):
    tree = SourceTree(tree_root)
    with pytest.raises(UsageError, match=r"could not build op_unselected.cpp: .*\.cpp:1:"):
        build_kernels(tree, tree.entries[1:2], WHEEL)
    with pytest.raises(UsageError, match=r"defines undefined_out, .* mine::undefined\.out"):
        build_kernels(tree, tree.entries[2:], WHEEL)
    with pytest.raises(UsageError, match="matches the selection"):
        resolve_kernels(str(tree_root), [], lambda name: False)


def test_programs_of_a_tree_run_only_with_the_headers_of_the_wheel(tree_root):
    assert find_source_tree(str(WHEEL.root)) is None
    package = Package(WHEEL.root, source_tree=find_source_tree(str(tree_root)))
    assert package.version == "9.1.0a0"
    assert build_runner(package) == build_runner(WHEEL)
    build_runner.cache_clear()
    (tree_root / "runtime/core/evalue.h").write_text("")
    assert build_runner(package) is None


@pytest.mark.skipif("EXECUTORCH_SOURCE" not in os.environ, reason="needs a checkout of ExecuTorch")
def test_checkout_builds_the_runtime_and_the_selected_kernels():
    names = {"aten::acos.out", "aten::index.Tensor_out"}
    sources = resolve_kernels(os.environ["EXECUTORCH_SOURCE"], [], names.__contains__)
    assert list(resolve_libraries(sources.package, sources.libraries).values()) == [names]
