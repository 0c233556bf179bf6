"""Setting a config's pixel format: its value range, normalization and input channels."""

import logging
from collections.abc import Callable

from swin_det.data import PixelFormat
from swin_det.errors import ConfigError
from swin_det.openmmlab.config.data import SWIN_DATASETS
from swin_det.openmmlab.config.tree import (
    ConfigNode,
    as_list,
    find_transforms,
    get_all_leaf_datasets,
    get_by_path,
    get_type_name,
)
from swin_det.utils.formatting import format_list

logger = logging.getLogger(__name__)

_LOADERS = ("SwinLoadImage", "LoadImageFromFile")
_DEFAULT_STATISTICS = {"mean": 114.5, "std": 57.6}  # ImageNet's, averaged over its channels


def get_recorded_pixel_format(recorded: ConfigNode) -> PixelFormat:
    """Return the pixel format that a checkpoint's config was trained with."""
    return PixelFormat.from_config(recorded.get("pixel_format") or dict(strict=False))


def resolve_pixel_format(
    config: ConfigNode, default: PixelFormat | None, is_explicit: Callable[[str], bool]
) -> None:
    """Set `pixel_format` to `default` unless it is explicit, and make the config follow it.

    A config that loads images in its own way, such as with another `color_type`, is left as it is.
    """
    loaders = find_transforms(config, *_LOADERS)
    if not loaders or any(loader.get("color_type", "color") != "color" for loader in loaders):
        return
    if not (config.get("pixel_format") and is_explicit("pixel_format")):
        if default is None:
            return
        config["pixel_format"] = default.to_config()
    pixel_format = PixelFormat.from_config(config["pixel_format"])
    if default and default.strict and pixel_format.strict:
        _require_same_type(pixel_format, default)
        if pixel_format.value_range and pixel_format.value_range != default.value_range:
            ranges = [f"{low:.6g} to {high:.6g}" for low, high in pixel_format.value_range]
            logger.info("The config fixes pixel_format.value_range at %s.", format_list(ranges))
    for dataset in get_all_leaf_datasets(config):
        if get_type_name(dataset) in SWIN_DATASETS:
            dataset["pixel_format"] = pixel_format.to_config()
    if not pixel_format.is_rgb8:
        for loader in loaders:
            loader["type"] = "SwinLoadImage"
        _set_model_input(config["model"], pixel_format, is_explicit)


def require_pixel_format_applied(config: ConfigNode) -> None:
    """Refuse a dataset class that would load 8-bit RGB for a model of other pixels."""
    pixel_format = PixelFormat.from_config(config.get("pixel_format"))
    for dataset in get_all_leaf_datasets(config):
        if not pixel_format.is_rgb8 and get_type_name(dataset) not in SWIN_DATASETS:
            raise ConfigError(
                f"The model takes {pixel_format.describe()}, which {get_type_name(dataset)} does "
                "not load. Use type='SwinCocoDataset', or pass --data DIR."
            )


def _require_same_type(actual: PixelFormat, expected: PixelFormat) -> None:
    if (actual.sample_type, actual.channel_count) != (expected.sample_type, expected.channel_count):
        raise ConfigError(
            f"The config's pixel_format is for {actual.describe()}, and the training images have "
            f"{expected.describe()}. Remove it, or start from finetune.py."
        )


def _set_model_input(
    model: ConfigNode, pixel_format: PixelFormat, is_explicit: Callable[[str], bool]
) -> None:
    channel_count = pixel_format.channel_count
    preprocessor = model.setdefault("data_preprocessor", dict(type="DetDataPreprocessor"))
    values: dict[str, object] = {"backbone.in_channels": channel_count}
    for key, fallback in _DEFAULT_STATISTICS.items():
        statistics = getattr(pixel_format, key) or [fallback] * channel_count
        values[f"data_preprocessor.{key}"] = list(statistics)
    # SwinLoadImage reverses three channels to BGR, and keeps any other number in order.
    values["data_preprocessor.bgr_to_rgb"] = channel_count == 3
    for path, value in values.items():
        if not is_explicit(f"model.{path}"):
            parent, key = path.split(".")
            model[parent][key] = value
    if channel_count != 3 and get_type_name(preprocessor) == "DetDataPreprocessor":
        preprocessor["type"] = "SwinDataPreprocessor"
    lengths = {len(as_list(preprocessor[key])) for key in _DEFAULT_STATISTICS}
    if (
        get_by_path(model, "backbone.in_channels") != channel_count
        or not lengths <= {1, channel_count}
        or (channel_count != 3 and preprocessor["bgr_to_rgb"])
    ):
        raise ConfigError(
            f"The images have {pixel_format.describe()}, so the model needs {channel_count} input "
            "channels. Remove model.backbone.in_channels and model.data_preprocessor's mean, std "
            "and bgr_to_rgb from the config, which are then set from the data."
        )
