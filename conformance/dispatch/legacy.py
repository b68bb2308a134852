"""The functions that the legacy registration rules register, for runtimes written in Python.

A runtime in another language implements the same functions, so their names are part of the
contract. Each function logs its name when it runs, and a `note_` function also logs its argument.
Python cannot pass by value, so `*_by_value` and `*_by_reference` differ only in other languages.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any


def build_legacy_functions(
    tensor_class: type,
    make_tensor: Callable[[str], Any],
    get_key: Callable[[Any], str],
    log: list[str],
) -> dict[str, Callable[..., Any]]:
    """Return the functions by name, with their tensors annotated as `tensor_class`.

    `make_tensor` creates a tensor for a dispatch key, and `get_key` returns a tensor's dispatch
    key. The functions append their entries to `log`.
    """
    if TYPE_CHECKING:
        from opconform.reference_impl import Tensor
    else:
        Tensor = tensor_class

    def increment(_: Tensor, number: int) -> int:
        log.append("increment")
        return number + 1

    def decrement(_: Tensor, number: int) -> int:
        log.append("decrement")
        return number - 1

    def add(_: Tensor, first: int, second: int) -> int:
        log.append("add")
        return first + second

    def zero(_: Tensor) -> int:
        log.append("zero")
        return 0

    def nothing(_: Tensor) -> None:
        log.append("nothing")

    def nothing_of_two(_: Tensor, __: Tensor) -> None:
        log.append("nothing_of_two")

    def empty_tuple(_: Tensor) -> tuple[()]:
        log.append("empty_tuple")
        return ()

    def same_by_reference(tensor: Tensor) -> Tensor:
        log.append("same_by_reference")
        return tensor

    def same_by_value(tensor: Tensor) -> Tensor:
        log.append("same_by_value")
        return tensor

    def twice(tensor: Tensor) -> tuple[Tensor, Tensor]:
        log.append("twice")
        return tensor, tensor

    def with_zero(tensor: Tensor) -> tuple[Tensor, int]:
        log.append("with_zero")
        return tensor, 0

    def list_tensors(first: Tensor, second: Tensor, third: Tensor) -> list[Tensor]:
        log.append("list_tensors")
        return [first, second, third]

    def list_ints(_: Tensor, first: int, second: int, third: int) -> list[int]:
        log.append("list_ints")
        return [first, second, third]

    def assorted(_: Tensor) -> tuple[Tensor, int, list[Tensor]]:
        log.append("assorted")
        return make_tensor("Meta"), 5, [make_tensor("CPU"), make_tensor("Meta")]

    def count_ints(_: Tensor, numbers: list[int]) -> int:
        log.append("count_ints")
        return len(numbers)

    def count_tensors(tensors: list[Tensor]) -> int:
        log.append("count_tensors")
        return len(tensors)

    def note_by_reference(tensor: Tensor) -> None:
        log.append(f"note_by_reference {get_key(tensor)}")

    def note_by_value(tensor: Tensor) -> None:
        log.append(f"note_by_value {get_key(tensor)}")

    def note_int(_: Tensor, number: int) -> None:
        log.append(f"note_int {number}")

    def note_int_count(_: Tensor, numbers: list[int]) -> None:
        log.append(f"note_int_count {len(numbers)}")

    def note_tensor_count(tensors: list[Tensor]) -> None:
        log.append(f"note_tensor_count {len(tensors)}")

    functions: tuple[Callable[..., Any], ...] = (
        increment, decrement, add, zero, nothing, nothing_of_two, empty_tuple, same_by_reference,
        same_by_value, twice, with_zero, list_tensors, list_ints, assorted, count_ints,
        count_tensors, note_by_reference, note_by_value, note_int, note_int_count,
        note_tensor_count,
    )  # fmt: skip
    return {function.__name__: function for function in functions}
