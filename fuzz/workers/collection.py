"""Imports without garbage collection, which takes a seventh of their time and frees little."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def disable_collection() -> Iterator[None]:
    """Collect nothing in the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def suspend_collection() -> Iterator[None]:
    """Collect nothing in the block, and exclude the objects that outlive it from collections."""
    with disable_collection():
        try:
            yield
        finally:
            gc.freeze()
