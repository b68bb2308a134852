"""The result of a check. A failure can be returned, recorded in a kernel context, or raised."""

from msgspec import Struct

from ..errors import AbortError


class KernelContext(Struct):
    """The error state of a running kernel."""

    error: str | None = None
    reason: str = ""


class Verdict(Struct, frozen=True, gc=False):
    """The result of a check: true if it passed. The reason for a failure is formatted lazily."""

    template: str = ""
    details: tuple[object, ...] = ()

    def __bool__(self) -> bool:
        return not self.template

    @property
    def reason(self) -> str:
        values = [list(detail) if isinstance(detail, tuple) else detail for detail in self.details]
        return self.template.format(*values)

    def or_fail(self, context: KernelContext, error: str = "InvalidArgument") -> bool:
        """Return whether the check passed. If not, store `error` and the reason in `context`."""
        if self.template:
            context.error, context.reason = error, self.reason
        return not self.template

    def or_abort(self) -> None:
        """Raise `AbortError` if the check failed."""
        if self.template:
            raise AbortError(self.reason)

    def __repr__(self) -> str:
        return f"<failed: {self.reason}>" if self.template else "<passed>"


PASSED = Verdict()


def make_failure(template: str, *details: object) -> Verdict:
    """Return a failed verdict whose reason is `template` formatted with `details`."""
    return Verdict(template, details)
