"""Choosing and setting the size that images are resized to."""

import math
from collections.abc import Sequence
from typing import Any

from swin_det.errors import ConfigError
from swin_det.openmmlab.config.options import DatasetSummary, HardwareInfo
from swin_det.openmmlab.config.tree import (
    AUTO,
    ConfigNode,
    find_transforms,
    get_by_path,
    get_dataloaders,
    get_type_name,
    iter_config_dicts,
)

Size = tuple[int, int]

MIN_AUTO_SIDE = 384
MAX_AUTO_SIDE = 1333
SIDE_BUDGET_BY_DEVICE = {"cpu": 384, "cuda": 1024}
MIN_OBJECT_PIXELS = 20  # The smallest anchor is 32 pixels wide.

_RESIZE_TYPES = ("Resize", "RandomResize", "RandomChoiceResize")
_SIZE_KEY_BY_TYPE = {
    "RandomCrop": "crop_size",
    "Pad": "size",
    "Mosaic": "img_scale",
    "CachedMosaic": "img_scale",
    "MixUp": "img_scale",
    "CachedMixUp": "img_scale",
    "BatchFixedSizePad": "size",
    "BatchResize": "scale",
    "BatchSyncRandomResize": "random_size_range",
}


def choose_long_side(summary: DatasetSummary, hardware: HardwareInfo) -> int:
    """Return the native long side within the device's budget, or more for small objects."""
    budget = min(summary.long_side, SIDE_BUDGET_BY_DEVICE.get(hardware.device, MIN_AUTO_SIDE))
    required = min(MIN_OBJECT_PIXELS / max(summary.small_object_ratio, 1e-6), 2 * summary.long_side)
    return min(32 * math.ceil(max(budget, required, MIN_AUTO_SIDE) / 32), MAX_AUTO_SIDE)


def find_test_resize(config: ConfigNode) -> ConfigNode | None:
    """Return the `Resize` transform that sets the evaluation image size."""
    loaders = get_dataloaders(config)
    candidates = iter_config_dicts([loaders.get(stage) for stage in ("test", "val", "train")])
    return next(
        (node for node in candidates if get_type_name(node) == "Resize" and "scale" in node), None
    )


def resolve_auto_scales(config: ConfigNode, side: int) -> None:
    """Replace each `scale="auto"` with `(side, side)`."""
    for resize in find_transforms(config, "Resize"):
        if resize.get("scale") == AUTO:
            resize["scale"] = (side, side)


def set_long_side(config: ConfigNode, side: int) -> None:
    """Set the evaluation long side, and scale every augmentation size in proportion.

    A recipe that pads its training batches to a fixed size gets that long side in training too.
    """
    resolve_auto_scales(config, side)
    resize = find_test_resize(config)
    if resize is None:
        raise ConfigError("--image-size needs a Resize with a `scale` in the config's pipelines.")
    reference = _to_pair(resize["scale"])
    stages = get_dataloaders(config)
    training = [stages.pop("train", None), get_by_path(config, "model.data_preprocessor")]
    fixed_sizes = [
        _to_pair(node["size"])
        for node in iter_config_dicts(training)
        if get_type_name(node) == "BatchFixedSizePad"
    ]
    _scale_transforms(training, side, fixed_sizes[0] if fixed_sizes else reference)
    _scale_transforms(list(stages.values()), side, reference)


def _scale_transforms(tree: Any, side: int, reference: Size) -> None:
    """Scale the sizes of the transforms in `tree`, such that `reference` gets that long side."""

    def scale_size(size: Size, keep_ratio: bool) -> Size:
        if keep_ratio:
            # Only a square bound fixes the long side whatever the image's shape.
            bound = max(1, round(side * min(size) / min(reference)))
            return bound, bound
        width, height = (max(1, round(side * length / max(reference))) for length in size)
        return width, height

    for node in iter_config_dicts(tree):
        if get_type_name(node) in _RESIZE_TYPES:
            key = "scales" if "scales" in node else "scale"
            sizes, keep_ratio = node.get(key), node.get("keep_ratio", False)
            if isinstance(sizes, list | tuple) and isinstance(sizes[0], list | tuple):
                node[key] = [scale_size(_to_pair(size), keep_ratio) for size in sizes]
            elif sizes is not None:
                node[key] = scale_size(_to_pair(sizes), keep_ratio)
        elif key := _SIZE_KEY_BY_TYPE.get(get_type_name(node), ""):
            is_absolute = node.get("crop_type", "absolute").startswith("absolute")
            if node.get(key) and is_absolute:
                node[key] = scale_size(_to_pair(node[key]), keep_ratio=False)


def _to_pair(size: int | Sequence[int]) -> Size:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
