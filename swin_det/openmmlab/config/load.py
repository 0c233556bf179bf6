"""Loading a config by path or by name."""

import importlib
import os
import sys
import traceback
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine.config import Config, DictAction
from mmengine.config.utils import ConfigParsingError

from swin_det.errors import ConfigError, SwinDetError
from swin_det.model_zoo import config_path
from swin_det.openmmlab.compat.config import resolve_packaged_config


def find_config(name_or_path: str | os.PathLike[str]) -> Path:
    """Return the file at that path, or else a shipped config or `PACKAGE::NAME`."""
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise ConfigError(f"{path} is a directory, not a config. See `swin-det configs`.")
    if "::" in path.parts[0]:
        return Path(resolve_packaged_config(path.as_posix()))
    # `configs/NAME` is how a checkout spells a shipped config.
    name = path.as_posix().removeprefix("configs/")
    if "/" not in name or name.startswith("_base_/"):
        return Path(config_path(name))
    raise ConfigError(f"There is no config file at {path}. See `swin-det configs`.")


def load_config(name_or_path: str | os.PathLike[str]) -> Config:
    """Return the config with its bases merged in. Loading a config executes it."""
    path = find_config(name_or_path)
    try:
        config = Config.fromfile(str(path), import_custom_modules=False)
        _import_custom_modules(config, path.parent)
    except SwinDetError:
        raise
    except Exception as error:  # The user's own code may raise anything.
        raise ConfigError(f"Cannot load the config {path}: {_format_load_error(error)}") from error
    return config


def parse_option_value(text: str) -> Any:
    """Parse the VALUE of `--cfg-options KEY=VALUE` as mmdet's scripts do."""
    return DictAction._parse_iterable(text)


def _import_custom_modules(config: Config, config_directory: Path) -> None:
    """Import `custom_imports`, also searching the config's directory and the current one."""
    options = config.get("custom_imports") or {}
    names = options.get("imports") or []
    for name in [names] if isinstance(names, str) else names:
        package = name.partition(".")[0]
        for directory in (str(config_directory.resolve()), os.getcwd()):
            if not find_spec(package) and PathFinder.find_spec(package, [directory]):
                sys.path.append(directory)
        try:
            importlib.import_module(name)
        except ImportError as error:
            if not options.get("allow_failed_imports"):
                raise ConfigError(
                    f"Cannot import {name}, which the config's custom_imports names: {error}. "
                    "Install what is missing, or put it beside the config."
                ) from error


def _format_load_error(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, ConfigParsingError) and "`_base_ = " in str(error):
        return (
            "it has an `import` and a `_base_`, which mmengine does not allow in one file. "
            "Remove the import, and list your own modules in `custom_imports`. Our configs are "
            '"swin_det::NAME" or __import__("swin_det").config_path("NAME").'
        )
    locations = [f" (line {f.lineno} of {f.filename})" for f in frames if f.name == "<module>"]
    return f"{type(error).__name__}: {error}{locations[-1] if locations else ''}"
