"""The exceptions with which an adapter reports that its runtime rejected an input."""

_MAX_SUMMARY_LENGTH = 160


class RefusedError(Exception):
    """The runtime rejected the input cleanly. Any other exception is an adapter error.

    Adapters raise this. `reference_impl.RefusalError` is different: it is the reference runtime's
    own exception, which the reference's adapter translates to this one.
    """

    @property
    def summary(self) -> str:
        """The outcome for a failure message, with the first line of the runtime's error."""
        lines = str(self).strip().splitlines()
        first_line = lines[0][:_MAX_SUMMARY_LENGTH] if lines else ""
        return f"refused ({first_line})" if first_line else "refused"


class AbortedError(RefusedError):
    """The runtime rejected the input with a failed assertion that would abort the process.

    The adapter intercepts the abort, as ExecuTorch's does with `longjmp`, and raises this instead.
    A rule can then expect an abort without a worker restart for each case. An abort that is not
    intercepted is a crash. The reference's adapter translates `reference_impl.AbortError` to this.
    """
