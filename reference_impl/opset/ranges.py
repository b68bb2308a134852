"""Predicates on a kernel's version range and types. Reproducers copy these functions.

A kernel is a tuple: (first version, last version or None, supported types by type parameter).
"""

from collections.abc import Collection, Mapping

TypeConstraints = Mapping[str, Collection[str]]
OpKernel = tuple[int, int | None, TypeConstraints]


def serves_version(kernel: OpKernel, since: int) -> bool:
    """Return whether `kernel` implements the schema version `since`.

    An open-ended kernel implements only its first version, as a later version may change the
    operator's semantics.
    """
    first, last, _ = kernel
    return first <= since <= (first if last is None else last)


def share_types(left: TypeConstraints, right: TypeConstraints) -> bool:
    """Return whether some assignment of types satisfies both `left` and `right`.

    A type parameter that is absent from one side is unconstrained on that side.
    """
    return all(not set(left[name]).isdisjoint(right[name]) for name in left if name in right)


def has_conflict(left: OpKernel, right: OpKernel) -> bool:
    """Return whether some version and assignment of types matches both `left` and `right`."""
    return (serves_version(left, right[0]) or serves_version(right, left[0])) and share_types(
        left[2], right[2]
    )


def is_reachable(kernel: OpKernel, versions: Mapping[int, TypeConstraints]) -> bool:
    """Return whether `kernel` matches some schema in `versions`.

    `versions` maps each since-version of the operator to the types that its schema allows.
    """
    return any(
        serves_version(kernel, since) and share_types(kernel[2], versions[since])
        for since in versions
    )
