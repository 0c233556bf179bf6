"""Atomic writes, overwrite protection and directory walks."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from swin_det.errors import ConfigError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` once it is complete and on disk.

    If the body raises, `path` keeps its content and the temporary file is removed.
    """
    temporary_path = path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_fingerprint(inputs: object) -> str:
    """Return a hash of JSON-like `inputs`. A `Path` counts with its file's size and mtime."""

    def serialize(value: object) -> object:
        if isinstance(value, Path) and os.path.isfile(value):
            status = value.stat()
            return os.path.abspath(value), status.st_size, status.st_mtime_ns
        return str(value)

    return hashlib.sha256(json.dumps(inputs, default=serialize).encode()).hexdigest()


def build_overwrite_error(path: Path) -> ConfigError:
    """Return the error for an existing output that was computed from other inputs."""
    return ConfigError(
        f"{path} exists, and was not computed from these inputs and options. "
        "Choose another output path, or replace it with --overwrite (overwrite=True)."
    )


@contextmanager
def reserve_outputs(
    main_output: Path, inputs: object, overwrite: bool, other_outputs: Iterable[Path] = ()
) -> Iterator[None]:
    """Lock a command's outputs, after checking that no result of other inputs would be replaced.

    Args:
        main_output: The lock and the fingerprint of `inputs` are hidden files next to it.
        inputs: Everything that determines the outputs, as `compute_fingerprint` accepts it.
        overwrite: Whether to replace outputs of other inputs.
        other_outputs: Further files that the command may replace.
    """
    fingerprint = compute_fingerprint(inputs).encode()
    fingerprint_path = main_output.with_name(f".{main_output.name}.inputs")
    main_output.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(fingerprint_path.with_suffix(".lock")).acquire(timeout=0)
    except Timeout:
        raise ConfigError(
            f"Another process is writing {main_output}. Wait for it, or choose another output path."
        ) from None
    with lock:
        if not (fingerprint_path.is_file() and fingerprint_path.read_bytes() == fingerprint):
            existing = next(filter(os.path.lexists, (main_output, *other_outputs)), None)
            if existing and not overwrite:
                raise build_overwrite_error(existing)
            with write_atomically(fingerprint_path) as temporary_path:
                temporary_path.write_bytes(fingerprint)
        yield


def walk_directory(
    root: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield `(directory, subdirectory names, file names)` top-down, in sorted order.

    Hidden entries are skipped. Symbolic links are followed, and each directory is visited once.
    As with `os.walk`, removing a name from the subdirectory list prunes it.
    """
    visited = set()
    for directory, subdirectories, file_names in os.walk(root, onerror=on_error, followlinks=True):
        real_path = os.path.realpath(directory)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = _sort_visible(subdirectories)
        yield Path(directory), subdirectories, _sort_visible(file_names)


def _sort_visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))
