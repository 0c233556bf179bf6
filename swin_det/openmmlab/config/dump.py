"""Storing a resolved config, as plain data and as a file."""

import pprint
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from mmengine.config import Config

from swin_det.utils.files import write_atomically

# Identifies the files that swin-det wrote, also in format 1 work dirs: do not reword it.
_HEADER = "# Resolved by swin-det. A new run in this folder rewrites this file.\n"
# These describe one launch. A later launch from the dumped file supplies its own.
_LAUNCH_KEYS = ("work_dir", "launcher", "device", "resume_from")


def to_builtin(value: Any) -> Any:
    """Convert `value` to CPU tensors and built-in types, which `weights_only=True` can load."""
    if isinstance(value, Mapping):
        return {to_builtin(key): to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [to_builtin(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    # The registries also accept a class or a function by its dotted name.
    has_name = hasattr(value, "__qualname__")
    return f"{value.__module__}.{value.__qualname__}" if has_name else str(value)


def redact_paths(value: Any) -> Any:
    """Return plain data with each absolute path and URL reduced to its last component."""
    if isinstance(value, dict):
        # Class names such as Open Images' "/m/01g317" are not paths.
        return {k: item if k == "classes" else redact_paths(item) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(redact_paths, value))
    if isinstance(value, str):
        if "://" in value:
            return PurePosixPath(urlsplit(value).path).name
        if PureWindowsPath(value).root:  # Also true of POSIX absolute paths.
            return PureWindowsPath(value).name
    return value


class TextSafeConfig(Config):
    """A config whose strings are unchanged by dumping and loading it."""

    def to_stored_dict(self) -> dict[str, Any]:
        """Return the plain data that checkpoints and the dumped file record."""
        stored = {k: to_builtin(v) for k, v in self.to_dict().items() if k not in _LAUNCH_KEYS}
        if stored.get("resume"):
            stored.update(resume=False, load_from=None)
        return stored

    @property
    def pretty_text(self) -> str:
        lines = [_format_assignment(key, value) for key, value in self.to_stored_dict().items()]
        # mmengine expands {{...}} anywhere in a file's text. Only strings can hold two braces.
        return _HEADER + "\n".join(lines).replace("{{", "{\\x7b") + "\n"


def _format_assignment(key: str, value: Any) -> str:
    indent = len(key) + 3
    text = pprint.pformat(value, width=110 - indent, compact=True, sort_dicts=False)
    return f"{key} = " + text.replace("\n", "\n" + " " * indent)


def dump_config(config: TextSafeConfig, directory: Path) -> None:
    """Write `config` under its source file's name, without replacing a user's file."""
    path = directory / f"{Path(config.filename or 'config').stem}.py"
    while path.exists() and not path.read_bytes().startswith(_HEADER.encode()):
        path = path.with_stem(f"{path.stem}_resolved")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(config.pretty_text.encode(errors="surrogateescape"))
