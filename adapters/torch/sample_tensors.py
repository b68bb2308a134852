"""A real tensor for each backend key that is available without an accelerator."""

import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from opconform.fuzz.rule import UnexercisedError

_EXPRESSIONS = {
    "CPU": "torch.ones(1)",
    "Meta": "torch.ones(1, device='meta')",
    "PrivateUse1": "torch._C._acc.create_empty_tensor((1,), torch.float32)",
    "SparseCPU": "torch.ones(1).to_sparse()",
    "SparseCsrCPU": "torch.ones(1, 1).to_sparse_csr()",
    "QuantizedCPU": "torch.quantize_per_tensor(torch.ones(1), 1.0, 0, torch.qint8)",
    "MkldnnCPU": "torch.ones(1).to_mkldnn()",
    "NestedTensorCPU": "torch.nested.nested_tensor([torch.ones(1)])",
}
# (backend key, has autograd keys), by the bits of a tensor's DispatchKeySet.
_descriptions: dict[int, tuple[str, bool]] = {}


def get_tensor_expression(key: str, autograd: bool) -> str:
    """Return Python source for a tensor of backend `key`, with or without `autograd` keys."""
    if key not in _EXPRESSIONS:
        raise UnexercisedError(f"the adapter cannot create a {key} tensor")
    expression = _EXPRESSIONS[key]
    return expression if autograd else f"torch.inference_mode()(lambda: {expression})()"


@cache
def make_tensor(key: str, autograd: bool) -> Any:
    """Create the tensor by evaluating the same expression that a reproducer contains."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tensor = eval(get_tensor_expression(key, autograd), {"torch": torch})
    except (RuntimeError, AttributeError) as error:
        raise UnexercisedError(f"this build cannot create a {key} tensor: {error}") from None
    _descriptions[torch._C._dispatch_keys(tensor).raw_repr()] = key, autograd
    return tensor


def describe_tensor(tensor: Any) -> tuple[str, bool]:
    """Return the `make_tensor` arguments that give the dispatch keys of `tensor`, if any do."""
    keys = torch._C._dispatch_keys(tensor) if isinstance(tensor, torch.Tensor) else None
    if not keys:
        return repr(tensor), True
    return _descriptions.get(keys.raw_repr(), (str(keys), True))


def make_all_tensors() -> None:
    """Fill the cache before workers are forked, and before a fallback can intercept creation."""
    for key in _EXPRESSIONS:
        for autograd in (True, False):
            with suppress(UnexercisedError):
                make_tensor(key, autograd)
