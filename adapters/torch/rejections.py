"""Translates PyTorch's errors for the adapter."""

from collections.abc import Callable
from typing import Any, TypeVar

from opconform.adapters.torch import runtime_api
from opconform.conformance.errors import RefusedError

T = TypeVar("T")


def call_runtime(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Call `function`, and translate a rejection by PyTorch into `RefusedError`."""
    try:
        return function(*arguments, **keywords)
    except runtime_api.REJECTION_ERRORS as error:
        raise RefusedError(str(error)) from None
