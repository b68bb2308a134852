"""The public functions with which a script runs Triton kernels as `opconform ops` does."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from opconform.adapters.torch.ops.lazy_tensors import LazyTensorMode
from opconform.adapters.torch.triton import session


def interpret_triton() -> None:
    """Make the Triton kernels that are imported from now on run on the CPU."""
    session.enable_interpreter()


@contextmanager
def check_triton(config_index: int = 0, large: bool = False) -> Iterator[None]:
    """Raise `AssertionError` if a Triton kernel that the block launches has a memory error.

    `config_index` selects the autotune config. With `large`, only the corner programs of each grid
    run, and PyTorch's large tensors are zeros that commit no memory.
    """
    with session.check_launches(config_index, large), LazyTensorMode() if large else nullcontext():
        yield
