"""Selecting a run's work dir and resume checkpoint, and locking the directory."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from swin_det.checkpoint import find_checkpoint
from swin_det.errors import CheckpointError, ConfigError
from swin_det.openmmlab.config.options import TrainOptions
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.training.distributed import run_on_rank_zero
from swin_det.utils.files import PARTIAL_SUFFIX, write_atomically

logger = logging.getLogger(__name__)

LAST_CHECKPOINT = "last_checkpoint"
_RESULT_FILES = ("metrics.json", "report.html")


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints that a run has written in `directory`."""
    patterns = ("epoch_*.pth", "iter_*.pth", "best_*.pth")
    paths = [path for pattern in patterns for path in sorted(directory.glob(pattern))]
    # With the hook's `out_dir` or `filename_tmpl`, only the `last_checkpoint` file names one.
    if os.path.isfile(directory / LAST_CHECKPOINT):
        with suppress(CheckpointError):
            paths.append(find_checkpoint(directory, prefer="last"))
    return list(dict.fromkeys(paths))


def _find_result_file(directory: Path) -> str | None:
    return next((name for name in _RESULT_FILES if os.path.exists(directory / name)), None)


def set_last_checkpoint(checkpoint: Path, work_dir: Path | None = None) -> None:
    """Write the `last_checkpoint` file beside `checkpoint`, and in `work_dir` if that differs."""
    for directory in {checkpoint.parent, work_dir or checkpoint.parent}:
        with write_atomically(directory / LAST_CHECKPOINT) as temporary_path:
            temporary_path.write_bytes(os.fsencode(checkpoint))


def get_default_work_dir(name: str, resume: bool) -> Path:
    """Return the next unused of `work_dirs/NAME`, `NAME-2`, ..., or the last used to resume."""
    parent = Path("work_dirs").absolute()

    def get_directory(number: int) -> Path:
        return parent / (name if number == 1 else f"{name}-{number}")

    def is_used(number: int) -> bool:
        # A run dumps its config before its first step, and may end before its first checkpoint.
        directory = get_directory(number)
        has_outputs = bool(list_checkpoints(directory) or _find_result_file(directory))
        return has_outputs or (directory / f"{name}.py").exists()

    suffixes = [path.name.removeprefix(f"{name}-") for path in parent.glob("*")]
    numbers = [1, *(int(suffix) for suffix in suffixes if suffix.isdecimal())]
    last_number = max(filter(is_used, numbers), default=0)
    return get_directory(max(last_number, 1) if resume else last_number + 1)


def select_train_paths(source: LoadedConfig, options: TrainOptions) -> tuple[Path, Path | None]:
    """Return a training run's work dir, and the checkpoint to resume or None."""
    config = source.values
    resume = options.resume or (config.get("resume") and (config.get("load_from") or True))
    named_dir = options.work_dir or config.get("work_dir")
    work_dir = Path(named_dir or get_default_work_dir(source.name, bool(resume))).absolute()
    if not resume:
        return work_dir, None
    if resume is True and not list_checkpoints(work_dir):
        logger.warning("%s has no checkpoint to resume: starting from the beginning.", work_dir)
        return work_dir, None
    checkpoint = find_checkpoint(work_dir if resume is True else resume, prefer="last").absolute()
    if named_dir:
        return work_dir, checkpoint
    for directory in (work_dir if resume is True else Path(resume).absolute(), checkpoint.parent):
        if os.path.exists(directory / LAST_CHECKPOINT):
            return directory, checkpoint
    return get_default_work_dir(source.name, resume=False), checkpoint


def select_test_dir(source: LoadedConfig, work_dir: Path | None, checkpoint: Path) -> Path:
    """Return `work_dir`, or else a directory for test results that holds no training run."""
    if work_dir:
        return work_dir.absolute()
    if checkpoint.with_name(LAST_CHECKPOINT).exists() and os.access(checkpoint.parent, os.W_OK):
        return checkpoint.parent / "test"
    default_dir = Path(source.values.get("work_dir") or Path("work_dirs", source.name)).absolute()
    return default_dir / f"test-{checkpoint.stem}" if list_checkpoints(default_dir) else default_dir


def create_work_dir(directory: Path) -> None:
    """Create `directory` and check that files can be written in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        probe = directory / f".{os.getpid()}{PARTIAL_SUFFIX}"
        probe.write_bytes(b"?")
        probe.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot write to the work dir {directory}: {error.strerror}. "
            "Choose another with --work-dir."
        ) from error


@contextmanager
def lock_work_dir(directory: Path, resume_from: Path | None) -> Iterator[None]:
    """Lock `directory` on rank 0, refusing one that is in use or holds another run."""
    with ExitStack() as stack:
        run_on_rank_zero(lambda: _acquire_lock(directory, resume_from, stack))
        yield


def _acquire_lock(directory: Path, resume_from: Path | None, stack: ExitStack) -> None:
    create_work_dir(directory)
    try:
        # The operating system releases the lock when the process ends, for any reason.
        stack.enter_context(FileLock(directory.resolve() / ".lock", timeout=0))
    except Timeout:
        raise ConfigError(
            f"Another run is using {directory}. Stop it, or choose another --work-dir."
        ) from None
    directories = {path.parent.resolve() for path in list_checkpoints(directory)}
    if directories and not (resume_from and resume_from.parent.resolve() in directories):
        raise ConfigError(
            f"{directory} holds the checkpoints of an earlier run. "
            "Continue that run with --resume, or choose another --work-dir."
        )
    if not directories and (name := _find_result_file(directory)):
        raise ConfigError(
            f"{directory} holds a {name} that training would replace. "
            "Move it, or choose another --work-dir."
        )
    for partial_file in directory.glob(f".*.pth*{PARTIAL_SUFFIX}"):
        partial_file.unlink()
