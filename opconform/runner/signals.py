"""SIGTERM and SIGHUP as `KeyboardInterrupt`, so that a run writes its report and cleans up."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interrupt_on_termination(redeliver: bool = False) -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM and SIGHUP inside the context.

    A signal that is ignored, as under `nohup`, or that has a handler is left unchanged. With
    `redeliver`, the signal takes its default action when the context exits.
    """
    received_signals: list[int] = []

    def raise_interrupt(signal_number: int, _: object) -> None:
        # When a terminal closes, both the kernel and the shell send SIGHUP.
        if not (received_signals and signal_number == signal.SIGHUP):
            received_signals.append(signal_number)
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        signal_number
        for signal_number in (signal.SIGTERM, signal.SIGHUP)
        if is_main_thread and signal.getsignal(signal_number) is signal.SIG_DFL
    ]
    for signal_number in signal_numbers:
        signal.signal(signal_number, raise_interrupt)
    try:
        yield
    finally:
        for signal_number in signal_numbers:
            signal.signal(signal_number, signal.SIG_DFL)
        if redeliver and received_signals:
            signal.raise_signal(received_signals[0])
