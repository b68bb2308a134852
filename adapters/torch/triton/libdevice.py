"""NumPy implementations of the functions in CUDA's libdevice, by symbol."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opconform.adapters.torch.triton.monitor import UnsupportedKernelError


def _call_special(name: str, *arrays: Any) -> Any:
    """Call a function of `torch.special`, unseen by the modes that observe the operator."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        tensors = [torch.from_numpy(np.array(array, np.float64)) for array in arrays]
        return getattr(torch.special, name)(*tensors).numpy()


def _to_unsigned(array: Any) -> Any:
    return array.view(f"u{array.itemsize}")


def _count_leading_zeros(array: Any) -> Any:
    bit_lengths = np.vectorize(lambda item: int(item).bit_length())(_to_unsigned(array))
    return array.itemsize * 8 - bit_lengths


def _round_half_away(array: Any) -> Any:
    truncated = np.trunc(array)
    return truncated + np.copysign(np.abs(array - truncated) >= 0.5, array)


def _compute_gamma(array: Any) -> Any:
    sign = np.where((array < 0) & (np.floor(array) % 2 == 1), -1, 1)
    return sign * np.exp(_call_special("gammaln", array))


_SPECIAL_NAMES = {
    **{name: name for name in ("erf", "erfc", "erfcx", "erfinv")},
    **{name: f"bessel_{name}" for name in ("j0", "j1", "y0", "y1")},
    "lgamma": "gammaln",
    "normcdf": "ndtr",
    "normcdfinv": "ndtri",
    "cyl_bessel_i0": "i0",
    "cyl_bessel_i1": "i1",
}
_NUMPY_NAMES = (
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2"),
    *("asinh", "acosh", "atanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sqrt", "cbrt", "pow", "hypot", "floor", "ceil", "trunc", "rint", "abs", "fabs", "fmod"),
    *("fmin", "fmax", "copysign", "nextafter", "ldexp", "isnan", "isinf", "isfinite", "signbit"),
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES},
    **{name: functools.partial(_call_special, item) for name, item in _SPECIAL_NAMES.items()},
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("div", "fdivide"), np.divide),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "llabs": np.abs,
    "finite": np.isfinite,
    "scalbn": np.ldexp,
    "powi": np.power,
    "tgamma": _compute_gamma,
    "clz": _count_leading_zeros,
    "popc": lambda x: np.bitwise_count(_to_unsigned(x)),
    "ffs": lambda x: np.where(x == 0, 0, np.bitwise_count(_to_unsigned(x ^ (x - 1)))),
    "rcp": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "rhypot": lambda x, y: 1 / np.hypot(x, y),
    "exp10": lambda x: np.power(10.0, x),
    "sinpi": lambda x: np.sin(math.pi * x.astype(np.float64)),
    "cospi": lambda x: np.cos(math.pi * x.astype(np.float64)),
    "erfcinv": lambda x: _call_special("ndtri", x / 2) / -math.sqrt(2),
    "fdim": lambda x, y: np.maximum(x - y, 0),
    "fma": lambda x, y, z: x.astype(np.float64) * y.astype(np.float64) + z.astype(np.float64),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "remainder": lambda x, y: x - y.astype(np.float64) * np.rint(x.astype(np.float64) / y),
    "ilogb": lambda x: np.frexp(x)[1] - 1,
    "logb": lambda x: np.floor(np.log2(np.abs(x.astype(np.float64)))),
    "float_as_int": lambda x: x.view(np.int32),
    "float_as_uint": lambda x: x.view(np.uint32),
    "double_as_longlong": lambda x: x.view(np.int64),
    **dict.fromkeys(("int_as_float", "uint_as_float"), lambda x: x.view(np.float32)),
    "longlong_as_double": lambda x: x.view(np.float64),
}
_INTEGER_ROUNDINGS = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


@functools.cache
def find_function(symbol: str) -> Callable[..., Any]:
    """Return the implementation of `symbol`, such as `__nv_fast_expf` or `__nv_fadd_rn`."""
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if match := re.fullmatch(r"(?:float|double)2u?(?:int|ll)_(r[nzdu])", name):
        return _INTEGER_ROUNDINGS[match[1]]
    if re.fullmatch(r"(u?int|u?ll|double)2(float|double)_rn", name):
        return np.positive
    # Affixes name the operand type. Only the default rounding mode is implemented.
    stem = name.removesuffix("_rn")
    candidates = [stem, re.sub("(f|d|ll)$", "", stem)]
    if stem != name:
        candidates.append(stem[1:])
    for candidate in candidates:
        if candidate in FUNCTIONS:
            return FUNCTIONS[candidate]
    raise UnsupportedKernelError(f"the external function {symbol} is not implemented")
