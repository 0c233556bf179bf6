"""Patches for mmengine 0.10.7's `Config`: packaged bases, byte order marks and explicit `lr`."""

import importlib.util
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from mmengine.config import Config

from swin_det.errors import ConfigError
from swin_det.model_zoo import config_path


def patch_config() -> None:
    """Apply every patch in this module."""
    config_module = vars(sys.modules["mmengine.config.config"])
    config_module["open"] = _open_without_bom
    # mmengine's version imports pkg_resources, which setuptools 82 removed.
    config_module["get_installed_path"] = _find_package_directory
    _patch_base_resolution()
    _patch_lr_merge()


def resolve_packaged_config(reference: str) -> str:
    """Return the path of the config that `PACKAGE::NAME` refers to."""
    package, _, name = reference.partition("::")
    if package == "swin_det":
        return config_path(name)
    directory = Path(_find_package_directory(package), ".mim", "configs")
    path = directory / f"{name.removesuffix('.py')}.py"
    if not path.is_file():
        raise ConfigError(f"There is no config {reference}: no such file in {directory}.")
    return str(path)


def _find_package_directory(package: str) -> str:
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or spec.origin is None:
        raise ConfigError(f"Cannot load a config from {package!r}: it is not installed.")
    return str(Path(spec.origin).parent)


def _open_without_bom(file: Any, mode: str = "r", **kwargs: Any) -> IO[Any]:
    """mmengine reads configs as plain UTF-8, and fails on the BOM that some editors add."""
    if mode == "r":
        kwargs["encoding"] = "utf-8-sig"
    return open(file, mode, **kwargs)


def _patch_base_resolution() -> None:
    """Support `_base_ = "swin_det::NAME"`.

    mmengine resolves only OpenMMLab's own packages. It also sets the package name as the registry
    scope of the inherited types, whereas swin-det's types are in mmdet's scope.
    """
    original = Config._get_cfg_path

    def get_base_path(base: str, child_path: str) -> tuple[str, str | None]:
        if "::" not in base:
            return original(base, child_path)
        package = base.partition("::")[0]
        return resolve_packaged_config(base), None if package == "swin_det" else package

    Config._get_cfg_path = staticmethod(get_base_path)


def _patch_lr_merge() -> None:
    """Disable `auto_scale_lr` when a child config or `--cfg-options` sets the learning rate.

    mmengine scales any learning rate, including one that the user set. swin-det's schedules mark
    theirs with `auto_scale_lr.recipe_lr`, and only the merge can tell an override from it.
    Configs without the key are not affected.
    """
    original = Config._merge_a_into_b

    def merge(overrides: Any, base: Any, allow_list_keys: bool = False) -> Any:
        merged = original(overrides, base, allow_list_keys)
        recipe_lr = _get_nested(merged, "auto_scale_lr", "recipe_lr")
        if recipe_lr is None:
            return merged
        is_recipe = _get_nested(overrides, "auto_scale_lr", "recipe_lr") is not None
        if _get_lr(merged) != recipe_lr or (_get_lr(overrides) is not None and not is_recipe):
            scaling = merged["auto_scale_lr"] = merged["auto_scale_lr"].copy()
            del scaling["recipe_lr"]
            is_requested = bool(_get_nested(overrides, "auto_scale_lr", "enable"))
            scaling["enable"] = is_requested and not is_recipe
        return merged

    Config._merge_a_into_b = staticmethod(merge)


def _get_lr(config: Any) -> float | None:
    return _get_nested(config, "optim_wrapper", "optimizer", "lr")


def _get_nested(node: Any, *keys: str) -> Any:
    for key in keys:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node
