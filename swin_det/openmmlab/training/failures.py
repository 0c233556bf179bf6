"""Translating the exceptions of a run into messages that name the cause and the fix."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from swin_det.checkpoint import find_checkpoint
from swin_det.errors import CheckpointError, ConfigError, SwinDetError
from swin_det.openmmlab.training.work_dir import LAST_CHECKPOINT

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OUT_OF_MEMORY = re.compile(r"can't allocate memory|out of memory|bad_alloc", re.IGNORECASE)
_WORKER_EXIT = re.compile(r"DataLoader worker \(pid")
_RANK_EXIT = re.compile(r"gloo/transport|Connection (closed|reset) by peer")
_BUILD_ERROR = re.compile(r"is not in the \S+ registry|unexpected keyword argument")


class TrainingError(SwinDetError):
    """A run cannot continue."""


@contextmanager
def translate_errors(work_dir: Path | None = None) -> Iterator[None]:
    """Raise errors that the user can fix as `TrainingError`. Others keep their traceback."""
    try:
        yield
    except (CheckpointError, ConfigError):
        raise
    except Exception as error:
        cause = next(filter(None, map(_format_cause, _iter_causes(error))), None)
        if cause is None:
            raise
        if work_dir and (work_dir / LAST_CHECKPOINT).is_file():
            checkpoint = find_checkpoint(work_dir, prefer="last")
            cause += f"\nThe last good checkpoint is {checkpoint}: continue from it with --resume."
        raise TrainingError(cause) from error


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _format_cause(error: BaseException) -> str | None:
    # A loader worker's error arrives with the worker's traceback in its message.
    text = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
    if isinstance(error, SwinDetError):
        return text
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(text):
        return (
            "Out of memory. These help: a smaller --batch-size (--accumulate N keeps the images "
            "per update), a smaller --image-size, --amp, and "
            "--cfg-options model.backbone.with_cp=True."
        )
    if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS:
        return (
            f"The disk is full: {error.strerror}. "
            "Free some space, or move the work dir to a larger disk."
        )
    if _WORKER_EXIT.search(text):
        return (
            f"A data loader worker died: {text.splitlines()[0]}\nThe usual causes are too little "
            "memory and a small /dev/shm. Use fewer: --cfg-options train_dataloader.num_workers=0."
        )
    if isinstance(error, torch.distributed.DistError) or _RANK_EXIT.search(text):
        return (
            "Another rank died or stopped responding, and its own output says why. "
            f"This rank received: {text.splitlines()[0]}"
        )
    if isinstance(error, KeyError | TypeError) and _BUILD_ERROR.search(text):
        reason = str(error.args[0]).partition(" Please check")[0]
        return f"The config cannot be built: {reason}\nCheck its spelling, and --cfg-options."
    if isinstance(error, ValueError) and "no valid anchor" in text:
        return (
            "An image is smaller than every anchor, and this recipe trains only on anchors that "
            "lie inside it. Raise --image-size, or use them all: "
            "--cfg-options model.train_cfg.rpn.allowed_border=-1."
        )
    if isinstance(error, ValueError) and "base_wd should not be None" in text:
        return (
            "optim_wrapper.paramwise_cfg scales the weight decay: set the optimizer's weight_decay."
        )
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"There is no file at {error.filename}. Check the paths in the config."
    return None
