"""The precedence rules that select a kernel for a dispatch key."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from ..keys import (
    ALIASES,
    AUTOGRAD,
    AUTOGRAD_KEYS,
    BACKEND_KEYS,
    EXPLICIT,
    IMPLICIT,
    NON_FUNCTIONAL,
    OTHER_BACKEND_KEYS,
    UNDEFINED,
)
from .dialect import DispatchDialect
from .kernels import RegisteredKernel

Reason = Literal[
    "direct", "explicit", "implicit", "autograd", "fallback", "ambiguous", "passes on", "missing"
]


class DispatchChoice(Struct, frozen=True):
    """The kernel selected for a key, if any. `source` is the key that it is registered at."""

    reason: Reason
    source: str = ""
    kernel: RegisteredKernel | None = None

    def __str__(self) -> str:
        return _REASON_DESCRIPTIONS.get(self.reason) or f"through {self.source}"


_REASON_DESCRIPTIONS = {
    "direct": "registered for this key",
    "fallback": "the fallback of this key",
    "ambiguous": f"{IMPLICIT} would hide a backend's own kernel",
    "passes on": "passes the call on",
    "missing": "no kernel",
}
_AMBIGUOUS = DispatchChoice("ambiguous")
_PASSES_ON = DispatchChoice("passes on")
_MISSING = DispatchChoice("missing")
_DEFAULT_DIALECT = DispatchDialect()
_COMPOSITES: tuple[tuple[str, Reason], ...] = (
    (NON_FUNCTIONAL, "explicit"),
    (EXPLICIT, "explicit"),
    (IMPLICIT, "implicit"),
)


def choose_kernel(
    key: str,
    kernels: Mapping[str, RegisteredKernel],
    fallbacks: Mapping[str, RegisteredKernel],
    backend: str = UNDEFINED,
    dialect: DispatchDialect = _DEFAULT_DIALECT,
) -> DispatchChoice:
    """Select the kernel for `key` from an operator's newest `kernels` and the `fallbacks`.

    `backend` is the backend key of the call, if it has one.
    """
    if key in kernels:
        return DispatchChoice("direct", key, kernels[key])
    if key in AUTOGRAD_KEYS:
        if IMPLICIT in kernels:
            if key == "AutogradOther" and not OTHER_BACKEND_KEYS.isdisjoint(kernels):
                return _AMBIGUOUS
            if EXPLICIT not in kernels and key.removeprefix(AUTOGRAD) not in kernels:
                if backend not in kernels or key == "AutogradOther":
                    return DispatchChoice("implicit", IMPLICIT, kernels[IMPLICIT])
                if dialect.implicit_conflict_raises:
                    return _AMBIGUOUS
        if AUTOGRAD in kernels:
            return DispatchChoice("autograd", AUTOGRAD, kernels[AUTOGRAD])
    else:
        for alias, reason in _COMPOSITES:
            if alias in kernels and (key == UNDEFINED or key in ALIASES[alias]):
                if alias == IMPLICIT and dialect.explicit_disables_implicit and EXPLICIT in kernels:
                    break
                return DispatchChoice(reason, alias, kernels[alias])
    if key in fallbacks:
        return DispatchChoice("fallback", key, fallbacks[key])
    return _MISSING if key == UNDEFINED or key in BACKEND_KEYS else _PASSES_ON


class DispatchTable(dict[str, DispatchChoice]):
    """The choice for each runtime key. `str()` omits keys that are missing or passed over."""

    def __str__(self) -> str:
        rows = [("key", "kernel", "why")] + [
            (key, choice.kernel.name if choice.kernel else "-", str(choice))
            for key, choice in self.items()
            if choice.reason not in ("missing", "passes on")
        ]
        key_width = max(len(key) for key, _, _ in rows)
        name_width = max(len(name) for _, name, _ in rows)
        return "\n".join(
            f"{key:{key_width}}  {name:{name_width}}  {reason}" for key, name, reason in rows
        )
