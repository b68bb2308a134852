"""The steps of a concurrent program in plain PyTorch, for reproducers."""

import itertools
from typing import Any

import torch

from opconform.adapters.torch.runtime_api import get_handle, is_accepted, make_kernel, record_call
from opconform.conformance.dispatch.histories import describe_call
from opconform.conformance.dispatch.interleaving import collect_as_garbage

namespace_numbers = itertools.count()


class TorchSteps:
    """Steps in a new namespace. Each has its own library, and returns its outcome."""

    def __init__(self) -> None:
        self.namespace = f"ns{next(namespace_numbers)}"
        self.libraries: dict[int, Any] = {}
        self.tensor = torch.ones(1)

    def register(self, number: int, method: str, *arguments: Any, **options: Any) -> str:
        library = self.libraries[number] = torch.library.Library(self.namespace, "FRAGMENT")
        function = getattr(library, method)
        return "accepted" if is_accepted(lambda: function(*arguments, **options)) else "refused"

    def impl(self, number: int, name: str, key: str, kernel_name: str) -> str:
        kernel = make_kernel(kernel_name)
        return self.register(number, "impl", name, kernel, key, allow_override=True)

    def release(self, number: int) -> str:
        self.libraries.pop(number)._destroy()
        return "done"

    def collect(self, number: int) -> str:
        collect_as_garbage([self.libraries.pop(number)])
        return "done"

    def find(self, name: str) -> str:
        is_found = is_accepted(lambda: get_handle(f"{self.namespace}::{name}"))
        return "found" if is_found else "not found"

    def get_overload(self, name: str) -> Any:
        packet_name, _, overload = name.partition(".")
        packet = getattr(getattr(torch.ops, self.namespace), packet_name)
        return getattr(packet, overload or "default")

    def call(self, name: str) -> str:
        kernels, result = record_call(lambda: self.get_overload(name)(self.tensor))
        return describe_call(kernels, result is ...)

    def hold(self, name: str) -> str:
        self.handle = self.get_overload(name)
        return "done"

    def call_held(self) -> str:
        kernels, result = record_call(lambda: self.handle(self.tensor))
        return describe_call(kernels, result is ...)

    def clean_up(self) -> str:
        while self.libraries:
            self.libraries.popitem()[1]._destroy()
        return "done"
