"""Dispatch keys and key sets. The key names are PyTorch's."""

from difflib import get_close_matches
from functools import cache

from msgspec import Struct

from .errors import RefusalError

# Devices and layers are in increasing priority. A layer with "{}" has one key for each device.
DEVICES = ("CPU", "CUDA", "XLA", "MPS", "Lazy", "PrivateUse1", "Meta")
_BACKEND_LAYERS = ("{}", "Quantized{}", "MkldnnCPU", "Sparse{}", "SparseCsr{}", "NestedTensor{}")
_LAYERS = (*_BACKEND_LAYERS, "BackendSelect", "AutogradOther", "Autograd{}")

UNDEFINED = "Undefined"
"""The key of an empty key set."""
IMPLICIT = "CompositeImplicitAutograd"
EXPLICIT = "CompositeExplicitAutograd"
NON_FUNCTIONAL = "CompositeExplicitAutogradNonFunctional"
AUTOGRAD = "Autograd"

_KEY_BITS = {
    layer.format(device): (1 << rank, 1 << device_rank if "{}" in layer else 0)
    for rank, layer in enumerate(_LAYERS)
    for device_rank, device in enumerate(DEVICES)
}
"""The (layer bit, device bit) of each runtime key. The device bit is 0 if it has no device."""
_KEY_NAMES = [[layer.format(device) for device in ("", *DEVICES)] for layer in _LAYERS]
"""Key names, indexed by layer and then by the bit length of a device mask."""
_BACKEND_MASK = (1 << len(_BACKEND_LAYERS)) - 1

RUNTIME_KEYS = tuple(_KEY_BITS)
BACKEND_KEYS = frozenset(key for key, (layer, _) in _KEY_BITS.items() if layer & _BACKEND_MASK)
AUTOGRAD_KEYS = frozenset(key for key in _KEY_BITS if key.startswith(AUTOGRAD))
_NESTED_KEYS = frozenset(f"NestedTensor{device}" for device in DEVICES)
OTHER_BACKEND_KEYS = BACKEND_KEYS - set(DEVICES) - _NESTED_KEYS
"""The backend keys whose autograd key is AutogradOther."""
_FUNCTIONAL_DEVICES = {"XLA", "Lazy"}

ALIASES: dict[str, frozenset[str]] = {
    IMPLICIT: BACKEND_KEYS | AUTOGRAD_KEYS,
    EXPLICIT: BACKEND_KEYS - _NESTED_KEYS,
    NON_FUNCTIONAL: (BACKEND_KEYS - _NESTED_KEYS)
    - {f"Sparse{device}" for device in DEVICES}
    - {
        layer.format(device) for layer in _LAYERS for device in _FUNCTIONAL_DEVICES if "{}" in layer
    },
    AUTOGRAD: AUTOGRAD_KEYS,
}
"""The runtime keys that each alias key expands to."""


class UnknownKeyError(RefusalError, ValueError):
    def __init__(self, key: str, kind: str, choices: list[str]) -> None:
        matches = get_close_matches(str(key), choices, 1)
        hint = f"; did you mean {matches[0]!r}?" if matches else ""
        super().__init__(f"{key!r} is not a {kind} key{hint}")


def check_key(key: str) -> None:
    if key not in _KEY_BITS and key not in ALIASES:
        raise UnknownKeyError(key, "dispatch", [*_KEY_BITS, *ALIASES])


class KeySet(Struct, frozen=True, gc=False):
    """A set of dispatch keys, stored as a bit mask of layers and a bit mask of devices.

    The masks are combined independently, so the union of Meta and SparseCPU has SparseMeta as its
    top key.
    """

    layers: int = 0
    devices: int = 0

    @classmethod
    def of(cls, *keys: str) -> "KeySet":
        layers = devices = 0
        for key in keys:
            if key not in _KEY_BITS:
                raise UnknownKeyError(key, "runtime", [*_KEY_BITS])
            layer, device = _KEY_BITS[key]
            layers |= layer
            devices |= device
        return cls(layers, devices)

    def __or__(self, other: "KeySet") -> "KeySet":
        return KeySet(self.layers | other.layers, self.devices | other.devices)

    @property
    def top(self) -> str:
        """The key of highest priority."""
        if not self.layers:
            return UNDEFINED
        return _KEY_NAMES[self.layers.bit_length() - 1][self.devices.bit_length()]

    def below_top(self) -> "KeySet":
        """Return the set without its top layer. For SparseCPU alone that is empty, not CPU."""
        lower_layers_mask = ((1 << self.layers.bit_length()) - 1) >> 1
        return KeySet(self.layers & lower_layers_mask, self.devices)

    def __repr__(self) -> str:
        return f"KeySet({', '.join(key for key, _ in compute_dispatch_path(self)[1][:-1])})"


@cache
def compute_dispatch_path(keys: KeySet) -> tuple[str, tuple[tuple[str, KeySet], ...]]:
    """Return the backend key of `keys`, and the path that dispatch follows through `keys`.

    The path has a (key, remaining key set) pair for each layer from the top down, and ends with
    `UNDEFINED`.
    """
    lower_path = compute_dispatch_path(keys.below_top())[1] if keys.layers else ()
    return KeySet(keys.layers & _BACKEND_MASK, keys.devices).top, ((keys.top, keys), *lower_path)


@cache
def get_tensor_keys(key: str, autograd: bool) -> KeySet:
    """Return the keys of a tensor of the backend `key`, with its autograd key if `autograd`."""
    if key not in BACKEND_KEYS:
        raise UnknownKeyError(key, "backend", sorted(BACKEND_KEYS))
    if not autograd:
        return KeySet.of(key)
    device_bit = _KEY_BITS[key][1]
    return KeySet.of(
        key, AUTOGRAD + (DEVICES[device_bit.bit_length() - 1] if device_bit else "Other")
    )
