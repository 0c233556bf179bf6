"""Turning SIGTERM, SIGINT and SIGHUP into a request to stop at the end of the step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


class TrainingInterrupted(SystemExit):
    """Raised after a signal, once the run is saved. The exit status is 128 plus its number."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number
        super().__init__(128 + signal_number)


@dataclass
class StopRequest:
    """Holds the number of the last stop signal, or 0."""

    signal_number: int = 0

    @contextmanager
    def install_signal_handlers(self) -> Iterator[None]:
        """Record stop signals inside the context. A second SIGINT raises KeyboardInterrupt."""
        # Only the main thread may set handlers.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM, *_get_hangup_signals()) if is_main else ()
        previous = {number: signal.signal(number, self._handle_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = number


@dataclass(frozen=True)
class SignalMaskingWorkerInit:
    """A `worker_init_fn` that leaves stop signals to the training process.

    Terminals and schedulers signal every process of a job, and a worker's exit would abort the
    step that is about to be saved.
    """

    worker_init_fn: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        for number in (signal.SIGINT, *_get_hangup_signals()):
            signal.signal(number, signal.SIG_IGN)
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=_exit_on_parent_sigterm, daemon=True).start()
        if self.worker_init_fn:
            self.worker_init_fn(worker_id)


def _get_hangup_signals() -> list[signal.Signals]:
    """Return `[SIGHUP]`, unless `nohup` ignores it or the platform has none."""
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        return [signal.SIGHUP]
    return []


def _exit_on_parent_sigterm() -> None:
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    os._exit(0)
