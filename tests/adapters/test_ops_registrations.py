"""What the PyTorch backend reads from an operator's registrations and from its library."""

import sys
from types import ModuleType

import msgspec
import pytest
import torch

from opconform.adapters.operator_selection import ImportedModule, ImportSummary
from opconform.adapters.torch.ops.handles import get_overload
from opconform.adapters.torch.ops.libraries import find_library_versions
from opconform.adapters.torch.ops.loading import record_generated_autograd
from opconform.adapters.torch.ops.schemas import build_listing, build_schema


def can_call(name, *arguments):
    try:
        get_overload(name)(*arguments)
    except (NotImplementedError, RuntimeError):
        return False
    return True


@pytest.mark.parametrize(
    "key",
    [
        *("", "CPU", "CUDA", "Meta", "SparseCPU", "QuantizedCPU", "catch_all"),
        *("CompositeImplicitAutograd", "CompositeExplicitAutograd"),
        *("CompositeExplicitAutogradNonFunctional", "Autograd", "AutogradCPU", "BackendSelect"),
    ],
)
def test_operator_is_unsupported_if_the_dispatcher_finds_no_kernel(key):
    with torch.library._scoped_library("registrations", "FRAGMENT") as library:
        name = library.define(f"only_{key}(Tensor x) -> Tensor")
        if key:
            library.impl(name, lambda _: torch.ones(1), key.replace("catch_all", ""))
        name = f"registrations::{name}"
        is_supported = not build_schema(name, "CPU").unsupported_reason
        assert is_supported == can_call(name, torch.ones(1))


def test_only_a_generated_autograd_kernel_is_known_to_need_a_backend_kernel():
    with torch.library._scoped_library("registrations", "FRAGMENT") as library:
        for name in ("generated", "standalone"):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, torch.clone, "CUDA")
        library.impl("standalone", torch.clone, "Autograd")
        with record_generated_autograd():
            torch.library.register_autograd(
                "registrations::generated", lambda _, gradient: gradient
            )
        assert not build_schema("registrations::standalone", "CPU").unsupported_reason
        assert "--device cuda" in build_schema("registrations::generated", "CPU").unsupported_reason


@pytest.mark.parametrize("device_types", ["cpu", "cuda", None])
def test_custom_op_has_only_what_its_author_registered(device_types):
    name = f"registrations::custom_{device_types}"

    @torch.library.custom_op(name, mutates_args=(), device_types=device_types)
    def create_ones(device: torch.device) -> torch.Tensor:
        return torch.ones(1)

    listing = build_listing(build_schema(name, "CPU"), "CPU")
    assert listing.has_kernel == can_call(name, torch.device("cpu")) == (device_types != "cuda")
    assert not (listing.has_fake_kernel or listing.has_backward)


def find_versions(module_name, file, operator="other::total"):
    module = ImportedModule(module_name, module_name, file, frozenset(), True)
    return find_library_versions(
        ImportSummary([module], frozenset(), frozenset(), {operator: []}, "torch")
    )


def test_version_comes_from_the_package_or_its_distribution(monkeypatch, tmp_path):
    package = ModuleType("versioned")
    vars(package).update(__version__="1.2", __file__=str(tmp_path / "versioned/__init__.py"))
    monkeypatch.setitem(sys.modules, "versioned", package)
    assert find_versions("versioned.ops", package.__file__) == {"versioned": "1.2"}
    local_file = str(tmp_path / "msgspec.py")
    assert find_versions("wrapper", local_file, "versioned::total") == {"versioned": "1.2"}
    version = msgspec.__version__
    monkeypatch.delattr(msgspec, "__version__")
    assert find_versions("_core", msgspec._core.__file__) == {"msgspec": version}
    assert find_versions("msgspec", local_file) == {}
