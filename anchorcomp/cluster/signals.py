"""Handling of Slurm's stop signals: SIGUSR2 before the time limit, SIGTERM on preemption and scancel.

With `proctrack/cgroup`, Slurm's default, a signal reaches only the process that srun started, which must
forward it. With `proctrack/linuxproc` it reaches every process, so a worker can receive it twice.
"""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

from anchorcomp.utils.errors import Interrupted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR2)


@contextmanager
def record_signals() -> Iterator[set[int]]:
    """Yield a set to which SIGINT and the stop signals are added as they arrive, with no other effect."""
    received_signals: set[int] = set()
    with _install_handler((signal.SIGINT, *STOP_SIGNALS), lambda number, _: received_signals.add(number)):
        yield received_signals


def interrupt_on_signals() -> AbstractContextManager[None]:
    """Convert the stop signals to KeyboardInterrupt, which `except Exception` does not catch.

    The trainer installs another handler while it runs, to save a checkpoint first.
    """
    return _install_handler(STOP_SIGNALS, _raise_interrupt)


@contextmanager
def block_warning_signal() -> Iterator[None]:
    """Block SIGUSR2, so that processes started in this context inherit the mask.

    accelerate's launcher, which SIGUSR2 would kill, never unblocks it. For a worker that is still starting,
    the signal stays pending until `interrupt_on_signals` unblocks it.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
    """Raise KeyboardInterrupt, unless the process is already cleaning up after an earlier signal."""
    if not isinstance(sys.exception(), (Interrupted, KeyboardInterrupt)):
        raise KeyboardInterrupt


@contextmanager
def _install_handler(
    signal_numbers: Sequence[signal.Signals], handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signal_numbers)
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
