"""Deserialize a local checkpoint file without executing code from it.

Pickles go through torch's restricted unpickler. No class or function that a file names is imported
or called: a known name maps to a stub in this module, and any other name aborts the load.
"""

import pickle
import re
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from swin_det.errors import CheckpointError

Checkpoint = dict[str, Any]

FORMAT_VERSION = 1

_ZIP_MAGIC, _PICKLE_MAGIC = b"PK\x03\x04", b"\x80"
_ERRORS_BY_HEADER = {
    rb"\Z": "is empty. Download or copy it again.",
    rb"version https://git-lfs": (
        "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    ),
    rb"(\xef\xbb\xbf)?\s*<": (
        "is an HTML or XML page, not weights: its URL returned a web page or an error. "
        "Use the direct download link."
    ),
}


def read_checkpoint_file(path: Path, display_name: str | None = None) -> Checkpoint:
    """Return the tensors and plain data in a torch or safetensors file, on the CPU.

    Args:
        path: The file. Its format is detected from its content.
        display_name: The name used in error messages. Defaults to `path`.
    """
    display_name = display_name or str(path)
    try:
        with path.open("rb") as file:
            header = file.read(256)
    except OSError as error:
        raise CheckpointError(f"Cannot read {display_name}: {error.strerror}.") from error
    is_safetensors = header[8:9] == b"{" and header[4:8] == bytes(4)
    if not (is_safetensors or header.startswith((_ZIP_MAGIC, _PICKLE_MAGIC))):
        raise CheckpointError(f"{display_name} {_describe_unknown_format(header)}")
    try:
        if is_safetensors:
            return dict(load_file(path))
        if header.startswith(_ZIP_MAGIC):
            _verify_checksums(path)
        checkpoint = _unpickle(path)
    except MemoryError:
        raise
    except Exception as error:  # A corrupt file can raise anything in either parser.
        raise CheckpointError(f"{display_name} {_describe_parse_error(error)}") from None
    if not isinstance(checkpoint, dict):
        raise CheckpointError(
            f"{display_name} contains a {type(checkpoint).__name__}, not a state dict. "
            "Save the weights with torch.save(model.state_dict(), path)."
        )
    _check_format_version(checkpoint.get("meta"), display_name)
    return checkpoint


def _unpickle(path: Path) -> object:
    with path.open("rb") as file, _allow_only_stubs():
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # torch reports a file that ends inside a global's name as an unknown global.
            if not file.read(1) and not zipfile.is_zipfile(file):
                raise EOFError from error
            raise
    _remove_stubs(content)
    return content


def _verify_checksums(path: Path) -> None:
    """torch writes a CRC for each tensor by default, but does not verify it when loading."""
    with zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile


def _describe_unknown_format(header: bytes) -> str:
    for pattern, message in _ERRORS_BY_HEADER.items():
        if re.match(pattern, header):
            return message
    return "is not a PyTorch or safetensors file. Pass a .pth, .bin or .safetensors checkpoint."


def _describe_parse_error(error: Exception) -> str:
    message = str(error)
    fix = "If you trust it, load it with the code that wrote it and save only model.state_dict()."
    if match := re.search(r"GLOBAL (\S+)", message):
        return f"is a pickle that would run code ({match[1]}), so it was not loaded. {fix}"
    if "TorchScript" in message:
        return f"is a TorchScript archive, which contains code, so it was not loaded. {fix}"
    if "Unsupported operand" in message:
        return f"is corrupt, or its pickle protocol cannot be read without running code. {fix}"
    return "is truncated or corrupt. Download or copy it again."


def _check_format_version(meta: object, display_name: str) -> None:
    version = meta.get("format_version") if isinstance(meta, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{display_name} has checkpoint format {version}, and this swin-det reads up to "
            f"{FORMAT_VERSION}. Upgrade swin-det."
        )


class _ObjectStub:
    """Accepts and discards any constructor arguments and any state."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _DtypeStub:
    """Replaces `numpy.dtype`: with an object dtype, NumPy would read the bytes as pointers."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code


class _ArrayStub(_ObjectStub):
    array: np.ndarray | None = None

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, buffer = state
        if isinstance(buffer, bytes):
            flat = np.frombuffer(buffer, dtype.code).copy()
            self.array = flat.reshape(shape, order="F" if is_fortran else "C")


def _build_scalar(dtype: _DtypeStub, buffer: bytes) -> object:
    return np.frombuffer(buffer, dtype.code).item()


def _build_empty_dict(*args: object) -> dict[Any, Any]:
    return {}


def _build_empty_bytes() -> bytes:
    return b""


# Each stub, and the pickled globals that it replaces.
_STUBS: dict[Any, tuple[str, ...]] = {
    _ObjectStub: (
        "argparse.Namespace",
        "builtins.dict",
        "builtins.float",
        "builtins.getattr",
        "builtins.int",
        "builtins.list",
        "mmengine.logging.history_buffer.HistoryBuffer",
        "numpy.ndarray",
        "pathlib.PosixPath",
        "pathlib.WindowsPath",
        "pathlib._local.PosixPath",
        "pathlib._local.WindowsPath",
        "types.SimpleNamespace",
    ),
    OrderedDict: (
        "mmcv.utils.config.ConfigDict",
        "mmengine.config.config.ConfigDict",
        "yacs.config.CfgNode",
    ),
    _ArrayStub: ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"),
    _DtypeStub: ("numpy.dtype",),
    _build_scalar: ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
    _build_empty_bytes: ("builtins.bytes",),
    _build_empty_dict: ("collections.defaultdict",),
}
_ALLOWLIST_LOCK = threading.Lock()


@contextmanager
def _allow_only_stubs() -> Iterator[None]:
    """Replace torch's process-wide allowlist, so that other libraries' entries do not apply."""
    entries: list[Any] = [(stub, name) for stub, names in _STUBS.items() for name in names]
    with _ALLOWLIST_LOCK:
        previous_entries = torch.serialization.get_safe_globals()
        torch.serialization.clear_safe_globals()
        try:
            with torch.serialization.safe_globals(entries):
                yield
        finally:
            torch.serialization.add_safe_globals(previous_entries)


def _remove_stubs(root: object) -> None:
    """Unwrap arrays and drop other stubs in place. Iterative: a pickle can be cyclic or deep."""
    stack, visited = [root], set()
    while stack:
        node = stack.pop()
        if id(node) in visited:
            continue
        visited.add(id(node))
        if isinstance(node, dict):
            for key, value in list(node.items()):
                if isinstance(value, _ArrayStub) and value.array is not None:
                    node[key] = value.array
                elif isinstance(value, _ObjectStub):
                    del node[key]
            stack.extend(node.values())
        elif isinstance(node, list):
            node[:] = [getattr(v, "array", None) if isinstance(v, _ObjectStub) else v for v in node]
            stack.extend(node)
        elif isinstance(node, tuple):
            stack.extend(node)
