"""Faults to inject into the original PyTorch, each detected by a rule that has known failures.

`FaultyTorch` is the target, and takes the fault's name as `-o fault=NAME`.
"""

import re
from typing import NamedTuple


class TorchFault(NamedTuple):
    rule: str
    inject: object
    is_masked_by_baseline: bool = False
    """Its failures all match a known signature, so only the regression corpus detects it."""


def _wrap_function(owner, name, wrapper):
    """Replace `owner.name` with `wrapper`, which receives the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))


def _make_parser_fault(pattern, replacement):
    """Replace `pattern` in schema text before it is parsed."""

    def inject(torch):
        _wrap_function(
            torch._C,
            "parse_schema",
            lambda original, text: original(re.sub(pattern, replacement, text)),
        )

    return inject


def _make_printer_fault(pattern, replacement):
    """Replace `pattern` in a schema's printed form."""

    def inject(torch):
        _wrap_function(
            torch._C.FunctionSchema,
            "__str__",
            lambda original, self: re.sub(pattern, replacement, original(self)),
        )

    return inject


def _make_registration_fault(replace_key):
    """Register under the key that `replace_key(key, registered_keys)` returns."""

    def inject(torch):
        def register_kernel(original, library, name, kernel, key, **keywords):
            dump = torch._C._dispatch_dump(f"{library.ns}::{name}")
            registered_keys = set(
                re.findall(r"^(\w+)(?:\[alias\])?: registered", dump, re.MULTILINE)
            )
            return original(library, name, kernel, replace_key(key, registered_keys), **keywords)

        _wrap_function(torch.library.Library, "impl", register_kernel)

    return inject


def _leak_autograd_kernels(torch):
    leaked_libraries = []

    def destroy_library(original, library):
        has_autograd_kernel = any(key.endswith("/AutogradCPU") for key in library._op_impls)
        if has_autograd_kernel:
            leaked_libraries.append(library)
        else:
            original(library)

    _wrap_function(torch.library.Library, "_destroy", destroy_library)


def _drop_inferred_mutation(torch):
    def infer_schema(original, function, **keywords):
        return re.sub(r"\(a\d!\)\?", "?", original(function, **keywords))

    _wrap_function(torch.library, "infer_schema", infer_schema)


IMPLICIT = "CompositeImplicitAutograd"
EXPLICIT = "CompositeExplicitAutograd"
FAULTS = {
    "star-not-printed": TorchFault("schema.print-parses-back", _make_printer_fault(r"\*, ", "")),
    "bool-default-printed-lower": TorchFault(
        "schema.print-parses-back", _make_printer_fault("=True", "=true")
    ),
    "symint-list-collapsed": TorchFault(
        "schema.print-parses-back",
        _make_printer_fault(r"(SymInt\[\] \w+)=\[(\d+)(, \2)+\]", r"\1=\2"),
        is_masked_by_baseline=True,
    ),
    "sized-list-collapsed-wrongly": TorchFault(
        "schema.print-parses-back",
        _make_printer_fault(r"(SymInt\[\d\] \w+)=\[(\d+)(, \2)+\]", r"\1=\2"),
        is_masked_by_baseline=True,
    ),
    "sign-lost-at-end-of-list": TorchFault(
        "schema.print-parses-back", _make_printer_fault(r"-1\.5\]", "1.5]")
    ),
    "layout-read-as-int": TorchFault(
        "schema.parse-agrees", _make_parser_fault(r"\bLayout\b", "int")
    ),
    "hex-float-lost": TorchFault(
        "schema.accepted-means-as-written", _make_parser_fault(r"float x=0x\w+", "float x=0")
    ),
    "wildcard-not-printed": TorchFault(
        "schema.print-keeps-annotations", _make_printer_fault(r"\(\*\)", "")
    ),
    "tabs-refused": TorchFault("schema.spelling-does-not-matter", _make_parser_fault("\t", "$")),
    "optional-mutation-not-inferred": TorchFault(
        "schema.inference-follows-annotations", _drop_inferred_mutation
    ),
    "non-functional-is-explicit": TorchFault(
        "dispatch.kernel-choice",
        _make_registration_fault(lambda key, _: key.removesuffix("NonFunctional")),
    ),
    "implicit-after-explicit-wins": TorchFault(
        "dispatch.kernel-choice",
        _make_registration_fault(
            lambda key, registered_keys: (
                "AutogradCPU" if key == IMPLICIT and EXPLICIT in registered_keys else key
            )
        ),
        is_masked_by_baseline=True,
    ),
    "autograd-kernels-stay": TorchFault(
        "dispatch.release-restores-previous", _leak_autograd_kernels
    ),
}


def FaultyTorch(fault):
    import torch

    from opconform.adapters.torch.target import TorchTarget

    FAULTS[fault].inject(torch)
    return TorchTarget()


if __name__.startswith("opconform_target"):
    import opconform.adapters.torch.target  # noqa: F401  (once, before the workers are forked)
