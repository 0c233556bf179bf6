"""Training on crops where resizing would make the objects too small, and the training scale.

`tile_size` is the side of a training crop and of an evaluation tile, in image pixels.
`training_scale` is the number of model pixels for each pixel of the median training image.
"""

import math
from dataclasses import replace
from typing import Any

from swin_det.errors import ConfigError
from swin_det.openmmlab.config import image_size
from swin_det.openmmlab.config.options import DatasetSummary, HardwareInfo, TrainOptions
from swin_det.openmmlab.config.tree import (
    AUTO,
    ConfigNode,
    as_list,
    find_transforms,
    get_leaf_datasets,
    get_type_name,
)

MIN_TILE_SIZE = 32

_CROP_TYPE = "SwinObjectCrop"
_CROP_OBJECT_PIXELS = 32  # The smallest anchor's side, which small objects get in a crop.
_MAX_CROPS_PER_IMAGE = 16  # in one epoch
_MAX_DENSITY_RATIO = 4  # A crop's assumed density of objects, relative to its image's.
_ASPECT_RATIO = 0.75  # The assumed short side of an image, relative to its long side.


def get_tile_size(config: Any) -> int:
    """Return the config's `tile_size`, or 0 for a model that sees whole images."""
    value = config.get("tile_size") or 0
    if type(value) is not int or (value and value < MIN_TILE_SIZE):
        raise ConfigError(
            f"tile_size must be 0 or an integer of at least {MIN_TILE_SIZE}, not {value!r}."
        )
    return value


def get_training_scale(config: Any) -> float | None:
    """Return the config's `training_scale`, or None if it records no valid one."""
    value = config.get("training_scale")
    return float(value) if type(value) in (int, float) and 1e-4 < value < 1e4 else None


def get_tiling_settings(recorded: Any) -> dict[str, float]:
    """Return those of `tile_size` and `training_scale` that a checkpoint's config sets."""
    values = dict(tile_size=get_tile_size(recorded), training_scale=get_training_scale(recorded))
    return {key: value for key, value in values.items() if value}


def resolve_crops(
    config: ConfigNode,
    options: TrainOptions,
    summary: DatasetSummary,
    hardware: HardwareInfo,
    recorded: ConfigNode | None,
) -> DatasetSummary:
    """Set `tile_size` and crop the training images if necessary. Return the crops' summary."""
    resize = image_size.find_test_resize(config)
    is_auto = resize is not None and resize["scale"] == AUTO and not options.image_size
    if "tile_size" not in config:
        if recorded:
            tile_size = get_tile_size(recorded)
        else:
            tile_size = _choose_tile_size(summary, hardware) if is_auto else 0
        if tile_size:
            config["tile_size"] = tile_size
    if not (tile_size := get_tile_size(config)):
        return summary
    ratio = max(summary.long_side / tile_size, 1)
    crops_per_image = max(_ASPECT_RATIO * ratio**2, 1)
    repeat_count = 1
    if not find_transforms(config, _CROP_TYPE):
        repeat_count = min(round(crops_per_image), _MAX_CROPS_PER_IMAGE)
        _add_crop(config["train_dataloader"], repeat_count)
    for crop in find_transforms(config, _CROP_TYPE):
        crop["size"] = tile_size
    fraction = min(_MAX_DENSITY_RATIO / crops_per_image, 1)
    return replace(
        summary,
        sample_count=summary.sample_count * repeat_count,
        max_instances=math.ceil(summary.max_instances * fraction),
        detection_limit=math.ceil(summary.detection_limit * fraction),
        long_side=min(tile_size, summary.long_side),
        small_object_ratio=summary.small_object_ratio * ratio,
    )


def record_training_scale(config: ConfigNode, summary: DatasetSummary) -> None:
    """Set `training_scale`, if the dataset's image sizes and the config's `Resize` are known."""
    resize = image_size.find_test_resize(config)
    if summary.classes and resize:
        sides = as_list(resize["scale"])
        long_side = min(max(sides), min(sides) / _ASPECT_RATIO)
        config["training_scale"] = round(long_side / summary.long_side, 4)


def _choose_tile_size(summary: DatasetSummary, hardware: HardwareInfo) -> int:
    """Return 0 unless even the largest automatic image size would shrink objects too far."""
    object_ratio = max(summary.small_object_ratio, 1e-6)
    required_side = min(image_size.MIN_OBJECT_PIXELS / object_ratio, summary.long_side)
    if required_side <= image_size.MAX_AUTO_SIDE:
        return 0
    scale = _CROP_OBJECT_PIXELS / (object_ratio * summary.long_side)
    side = image_size.SIDE_BUDGET_BY_DEVICE.get(hardware.device, image_size.MIN_AUTO_SIDE)
    return 32 * round(side / min(scale, 1) / 32)  # Upscaling adds no detail.


def _add_crop(loader: ConfigNode, repeat_count: int) -> None:
    for dataset in get_leaf_datasets(loader):
        types = [get_type_name(transform) for transform in dataset["pipeline"]]
        loading = [index for index, name in enumerate(types) if name.endswith("LoadAnnotations")]
        if not loading:
            raise ConfigError("tile_size needs a training pipeline with LoadAnnotations.")
        before, after = dataset["pipeline"][: loading[0] + 1], dataset["pipeline"][loading[0] + 1 :]
        dataset["pipeline"] = [*before, dict(type=_CROP_TYPE), *after]
    if repeat_count > 1:
        loader["dataset"] = dict(
            type="RepeatDataset", times=repeat_count, dataset=loader["dataset"]
        )
