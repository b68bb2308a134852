"""The adapter interface of the DLPack rules.

Its methods pass pointers, so they cannot cross the wire protocol. They need not translate errors:
an exception is a rejection, unless its type indicates a programming error, such as `NameError`.
That is an adapter error if the adapter's file raised it, and otherwise a failure of the runtime.
"""

from typing import Any, Protocol


class DLPackTarget(Protocol):
    has_read_only_tensors: bool
    """Declare it if the runtime marks tensors as read-only. Others may ignore DLPack's flag."""

    def import_dlpack(self, producer: Any) -> Any:
        """Return the runtime's tensor for `producer`, which has `__dlpack__`."""

    def export_dlpack(self, tensor: Any, **keywords: Any) -> Any:
        """Return a capsule for `tensor`. The default is `tensor.__dlpack__(**keywords)`.

        Set it to None if the runtime cannot export.
        """

    def read_values(self, tensor: Any) -> Any:
        """Return the elements of `tensor` as nested lists, without using DLPack."""


DLPACK_METHODS = ("import_dlpack", "export_dlpack", "read_values")
