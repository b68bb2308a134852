"""Grouping of tensors by type, with a byte limit. A group is a tuple of tensor indices."""

from collections import Counter
from collections.abc import Sequence

from .model import Tensor
from .storage import count_bytes
from .types import TypeId, type_id

Group = tuple[int, ...]


def take_tensors(tensors: Sequence[Tensor], limit: int, fine_grained: bool = False) -> list[Group]:
    """Group `tensors` by type, closing a group when it reaches `limit` bytes.

    The remaining groups close in order of type id. If `fine_grained` is true, `limit` applies to
    the total of all open groups, and they close together.
    """
    closed_groups: list[Group] = []
    open_groups: dict[TypeId, Group] = {}
    byte_counts: Counter[TypeId | None] = Counter()
    for index, tensor in enumerate(tensors):
        tensor_type = type_id(tensor.key, tensor.dtype)
        open_groups[tensor_type] = (*open_groups.get(tensor_type, ()), index)
        counter_key = None if fine_grained else tensor_type
        byte_counts[counter_key] += count_bytes(tensor)
        if byte_counts[counter_key] >= limit:
            byte_counts[counter_key] = 0
            types_to_close = sorted(open_groups) if fine_grained else [tensor_type]
            closed_groups += map(open_groups.pop, types_to_close)
    return closed_groups + [open_groups[tensor_type] for tensor_type in sorted(open_groups)]


def take_tensors_within(tensors: Sequence[Tensor], limit: int) -> list[Group]:
    """Group `tensors` by type, closing a group before it would exceed `limit` bytes.

    A group of zero bytes is never closed early. The remaining groups close in the order in which
    their types first appeared.
    """
    closed_groups: list[Group] = []
    open_groups: dict[TypeId, tuple[Group, int]] = {}
    for index, tensor in enumerate(tensors):
        tensor_type, tensor_bytes = type_id(tensor.key, tensor.dtype), count_bytes(tensor)
        group, group_bytes = open_groups.get(tensor_type, ((), 0))
        if group_bytes and group_bytes + tensor_bytes > limit:
            closed_groups.append(group)
            group, group_bytes = (), 0
        open_groups[tensor_type] = (*group, index), group_bytes + tensor_bytes
    return closed_groups + [group for group, _ in open_groups.values()]
