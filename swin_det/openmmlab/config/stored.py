"""Validate the config stored in a checkpoint, which is untrusted input.

Plain data is not safe by itself: the registry imports and calls any dotted `type`, mmcv passes the
NMS `type` to `eval`, and some detectors execute the config file that an option names. Therefore a
type must already be registered, and every other string must be a single word.
"""

import re
from collections.abc import Mapping
from typing import Any

from mmdet import registry

from swin_det.checkpoint import get_zoo_detector
from swin_det.errors import CheckpointError
from swin_det.model_zoo import config_path
from swin_det.openmmlab.config.load import load_config
from swin_det.openmmlab.config.pixels import get_recorded_pixel_format
from swin_det.openmmlab.config.tiling import get_tiling_settings

_MAX_DEPTH, _MAX_VALUES = 32, 100_000
# These types are looked up in mmcv.ops, not in a registry.
_OPS = {"nms", "soft_nms", "RoIAlign", "RoIPool", "DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"}
# These options contain paths, and a restored detector does not need them.
_INITIALIZATION_KEYS = ("init_cfg", "pretrained")


def get_stored_config(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the stored config without validating it: read numbers from it, but build nothing.

    Checkpoints from other libraries store no config, or Python text, and give None. A zoo
    detector gives the shipped config that it was trained with.
    """
    if detector := get_zoo_detector(checkpoint):
        recipe = load_config(config_path(detector.config)).to_dict()
        return dict(recipe, pixel_format=dict(strict=True))  # 8-bit RGB only
    meta = checkpoint.get("meta")
    config = meta.get("config") if isinstance(meta, Mapping) else None
    return config if isinstance(config, dict) and "model" in config else None


def get_stored_threshold(meta: Mapping[str, Any]) -> float | None:
    """Return the best-F1 score threshold in a checkpoint's `meta`, or None without a valid one."""
    value = meta.get("score_threshold")
    return value if isinstance(value, float) and 0 <= value <= 1 else None


def load_stored_config(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return a validated config with the checkpoint's model, pixels, scale and test pipeline."""
    stored = get_stored_config(checkpoint)
    if stored is None:
        raise CheckpointError(
            "This checkpoint was not written by `swin-det train`, or lost its `meta`, so it has no "
            "config that can be read safely. Pass the config that it was trained with: "
            "config=FILE, or --config FILE (to DetInferencer, model=FILE)."
        )
    imports = stored.get("custom_imports") or {}
    names = imports.get("imports") if isinstance(imports, Mapping) else imports
    if names and names not in ("swin_det", ["swin_det"], ("swin_det",)):
        raise _UntrustedConfigError("has custom_imports")
    validator = _ConfigValidator()
    pipeline = validator.copy_node(find_test_dataset(stored)["pipeline"], "the test pipeline")
    dataset = dict(type="SwinCocoDataset", ann_file="", pipeline=pipeline)
    model = validator.copy_node(stored.get("model"), "model")
    pixel_format = get_recorded_pixel_format(stored).to_config()
    config = dict(model=model, pixel_format=pixel_format, test_dataloader=dict(dataset=dataset))
    return config | get_tiling_settings(stored)


def find_test_dataset(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the test (or validation) dataset config that has the pipeline, inside any wrappers."""
    node = config.get("test_dataloader") or config.get("val_dataloader")
    for _ in range(_MAX_DEPTH):
        if not isinstance(node, Mapping):
            break
        if isinstance(node.get("pipeline"), list):
            return node
        node = node.get("dataset") or next(iter(node.get("datasets") or ()), None)
    raise CheckpointError(
        "The config has no test_dataloader.dataset.pipeline to preprocess images with. "
        "Pass one that has: config=FILE, or --config FILE."
    )


class _UntrustedConfigError(CheckpointError):
    def __str__(self) -> str:
        return (
            f"The config stored in this checkpoint {self.args[0]}, so it was not used. "
            "Pass a config that you trust: config=FILE, or --config FILE."
        )


class _ConfigValidator:
    def __init__(self) -> None:
        self._value_count = 0
        self._registered_types = set(_OPS)
        for child in (registry.MODELS, registry.TASK_UTILS, registry.TRANSFORMS):
            child.import_from_location()
            self._registered_types.update(child.module_dict, child.root.module_dict)

    def copy_node(self, node: Any, path: str, depth: int = 0) -> Any:
        """Return a validated copy of `node`. `path` locates it in error messages."""
        self._value_count += 1
        if depth > _MAX_DEPTH or self._value_count > _MAX_VALUES:
            raise _UntrustedConfigError(f"exceeds {_MAX_DEPTH} levels or {_MAX_VALUES} values")
        if isinstance(node, Mapping):
            _check_keys(node, path)
            keys = (key for key in node if key not in _INITIALIZATION_KEYS)
            return {key: self._copy_entry(key, node[key], path, depth) for key in keys}
        if isinstance(node, list | tuple):
            return type(node)(self.copy_node(item, path, depth + 1) for item in node)
        if node is None or isinstance(node, int | float) or _is_word(node):
            return node
        raise _UntrustedConfigError(
            f"has {_describe_value(node)} in {path}, which could name a file or code"
        )

    def _copy_entry(self, key: str, value: Any, path: str, depth: int) -> Any:
        if key != "type":
            return self.copy_node(value, f"{path}.{key}", depth + 1)
        type_name = value.removeprefix("mmdet.") if isinstance(value, str) else None
        if type_name not in self._registered_types:
            raise _UntrustedConfigError(
                f"names {_describe_value(value)} in {path}, which is not a registered type"
            )
        return type_name


def _check_keys(node: Mapping[Any, Any], path: str) -> None:
    if not all(isinstance(key, int) or _is_word(key) for key in node):
        raise _UntrustedConfigError(f"has a key in {path} that is not a single word")
    if node.get("_scope_") not in (None, "mmdet"):
        raise _UntrustedConfigError(f"takes {path} from another library")


def _is_word(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"\w*", value) is not None


def _describe_value(value: object) -> str:
    return repr(value[:80]) if isinstance(value, str) else f"a {type(value).__name__}"
