"""Printing log records to the console, and copying them to a run's log file."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import MemoryHandler

import torch.distributed
from rich.console import Console

from swin_det.utils.formatting import escape_control_characters

_LOGGER_NAMES = ("swin_det", "py.warnings")
# Third-party warnings that need no action from the user. They still reach the log file.
_NOISE = re.compile(
    r"(Deprecation|Future)Warning: |will be deprecated in future"
    # SwinRunner restores pending gradients, and gives DumpDetResults no prefix on purpose.
    r"|Resumed iteration number is not divisible|prefix is not set in metric class DumpDet"
    # With gradient accumulation, the first steps have no optimizer update.
    r"|Detected call of `scheduler.step\(\)` before"
    # mmengine names every parameter of a frozen stage.
    r"|is skipped since its requires_grad=False"
)


class _PipeSafeConsole(Console):
    def on_broken_pipe(self) -> None:
        """Keep running: Ctrl-C also ends a `tee` on the output, and the run has yet to save."""
        with suppress(SystemExit):
            super().on_broken_pipe()


class ConsoleHandler(logging.Handler):
    """Prints swin-det's records, and other libraries' warnings and errors, on rank 0."""

    def __init__(self, level: int = logging.INFO) -> None:
        super().__init__(level)
        self.console = _PipeSafeConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._printed_warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            if record.name.startswith("swin_det"):
                self.print(message)
        elif message not in self._printed_warnings and not _NOISE.search(message):
            self._printed_warnings.add(message)
            label = "warning" if record.levelno == logging.WARNING else "error"
            self.print(f"{label}: {message.rstrip()}", style="yellow")

    def print(self, text: str, style: str | None = None) -> None:
        """Print `text` with its control characters escaped."""
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized() and distributed.get_rank():
            return
        self.console.print("\n".join(map(escape_control_characters, text.split("\n"))), style=style)


def get_console_handler() -> ConsoleHandler | None:
    """Return the handler that an enclosing `log_to_console` installed."""
    handlers = logging.getLogger("swin_det").handlers
    return next((handler for handler in handlers if isinstance(handler, ConsoleHandler)), None)


@contextmanager
def log_to_console(level: int = logging.INFO) -> Iterator[ConsoleHandler]:
    """Print swin-det's log records and Python's warnings. A nested call changes nothing."""
    if handler := get_console_handler():
        yield handler
        return
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGER_NAMES):
            stack.callback(logger.setLevel, logger.level)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(logging.INFO)
            logger.propagate = False
        # A log file on a full disk must not print a traceback for each record.
        stack.callback(setattr, logging, "raiseExceptions", logging.raiseExceptions)
        logging.raiseExceptions = False
        stack.callback(logging.captureWarnings, False)
        logging.captureWarnings(True)
        handler = ConsoleHandler(level)
        stack.enter_context(_attach_handler(handler))
        yield handler


@contextmanager
def buffer_log_records() -> Iterator[MemoryHandler]:
    """Yield a handler that buffers records until `setTarget` gives it a log file's handler."""
    handler = MemoryHandler(capacity=1)
    with _attach_handler(handler):
        yield handler
    handler.close()


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    with ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGER_NAMES):
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield
