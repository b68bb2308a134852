"""The cases of the DLPack rules, and their features."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from opconform.fuzz.cases import CaseKind
from opconform.reference_impl.tensor.dlpack import DTYPE_CODES
from opconform.reference_impl.tensor.dlpack_abi import CPU_DEVICE, IS_COPIED, READ_ONLY
from opconform.reference_impl.tensor.layout import Ints, compute_dense_strides, get_default_order

DataType = tuple[int, int, int]
"""The code, bits and lanes of a DLDataType."""
FLOAT32 = DTYPE_CODES["float32"]
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPE_CODES.items()}
_HIGH_RANK = 9


class Offer(Struct, frozen=True, omit_defaults=True, gc=False):
    """The tensor that a producer offers. The fields are the parameters of `Producer`, in order."""

    sizes: Ints = ()
    strides: Ints | None = None
    """None stands for row-major strides."""
    dtype: DataType = FLOAT32
    version: tuple[int, int] | None = (1, 0)
    """None for a producer of legacy capsules only."""
    has_strides: bool = True
    has_data: bool = True
    has_deleter: bool = True
    takes_keywords: bool = True
    """False for a `__dlpack__` that takes only `stream`."""
    misalignment: int = 0
    """The distance of `data` from a 256-byte boundary, in elements."""
    byte_offset: int = 0
    flags: int = 0
    device: tuple[int, int] = CPU_DEVICE

    def __str__(self) -> str:
        dtype = _DTYPE_NAMES.get(self.dtype) or "(code {}, bits {}, lanes {})".format(*self.dtype)
        annotations = {
            f"strides {list(self.strides or ())}": self.strides,
            "NULL strides": not self.has_strides,
            "NULL data": not self.has_data,
            "NULL deleter": not self.has_deleter,
            f"data {self.misalignment} elements past alignment": self.misalignment,
            f"byte_offset {self.byte_offset}": self.byte_offset,
            "READ_ONLY": self.flags & READ_ONLY,
            "IS_COPIED": self.flags & IS_COPIED,
            f"device {self.device}": self.device != CPU_DEVICE,
            "legacy capsule": not self.version,
            f"version {self.version}": self.version not in (None, (1, 0)),
            "no max_version parameter": not self.takes_keywords,
        }
        parts = [annotation for annotation, applies in annotations.items() if applies]
        return f"<{', '.join([f'{dtype}{list(self.sizes)}', *parts])}>"


class DLPackCase(Struct, frozen=True, omit_defaults=True, gc=False):
    """A tensor to import, and how to export it."""

    offer: Offer
    max_version: tuple[int, int] | None = None
    dl_device: tuple[int, int] | None = None
    copy: bool | None = None
    consumed: tuple[bool, ...] = ()
    """For each of several exports, whether its capsule is consumed."""

    def get_keywords(self) -> dict[str, Any]:
        """Return the arguments of `__dlpack__` that are not None."""
        keywords = {"max_version": self.max_version, "dl_device": self.dl_device, "copy": self.copy}
        return {name: value for name, value in keywords.items() if value is not None}

    def __str__(self) -> str:
        text = f"import_dlpack({self.offer})"
        if keywords := ", ".join(f"{name}={value}" for name, value in self.get_keywords().items()):
            text += f", exported with {keywords}"
        if self.consumed:
            states = ["consumed" if is_consumed else "unconsumed" for is_consumed in self.consumed]
            text += f", exported as capsules: {', '.join(states)}"
        return text


def _list_stride_features(sizes: Ints, strides: Ints) -> Iterator[str]:
    row_major_strides = compute_dense_strides(sizes, get_default_order(len(sizes)))
    for size, stride, row_major_stride in zip(sizes, strides, row_major_strides, strict=True):
        if stride != row_major_stride:
            kind = "negative" if stride < 0 else "other" if stride else "zero"
            yield f"{kind} stride of a size-1 dim" if size == 1 else f"{kind} stride"


def list_features(case: DLPackCase) -> list[str]:
    offer = case.offer
    code, bits, lanes = offer.dtype
    features = {
        "dlpack": True,
        f"dtype code {code}": code != FLOAT32[0],
        f"dtype bits {bits}": bits != FLOAT32[1],
        "lanes": lanes != 1,
        "0-dim": not offer.sizes,
        "several dims": len(offer.sizes) > 1,
        "high rank": len(offer.sizes) >= _HIGH_RANK,
        "empty": 0 in offer.sizes,
        "size over 31 bits": max(offer.sizes, default=0) >= 2**31,
        "NULL strides": not offer.has_strides,
        "NULL data": not offer.has_data,
        "NULL deleter": not offer.has_deleter,
        "unaligned data": offer.misalignment,
        "byte offset": offer.byte_offset,
        "read-only": offer.flags & READ_ONLY,
        "copied": offer.flags & IS_COPIED,
        "foreign device": offer.device != CPU_DEVICE,
        "legacy capsule": not offer.version,
        "unknown major version": offer.version and offer.version[0] != 1,
        "producer without keywords": not offer.takes_keywords,
        "max_version": case.max_version,
        "dl_device": case.dl_device,
        f"copy={case.copy}": case.copy is not None,
        "consumed export": any(case.consumed),
    }
    names = [name for name, applies in features.items() if applies]
    if offer.strides:
        names += _list_stride_features(offer.sizes, offer.strides)
    return names


DLPACK_CASE_KIND = CaseKind(DLPackCase, list_features)
