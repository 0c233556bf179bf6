"""Fitting a config that was written for another backbone to `SwinBackbone`."""

from collections.abc import Callable

from swin_det.errors import ConfigError
from swin_det.models.config import resolve_config
from swin_det.openmmlab.config.recorded import get_recorded_number
from swin_det.openmmlab.config.tree import ConfigNode, as_list, get_by_path, get_type_name

_PREPROCESSOR = "model.data_preprocessor"
_IMAGENET_NORMALIZATION = dict(
    mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True
)
# These necks keep the stride of each map that they take.
_PYRAMID_TYPES = ("FPN", "SwinFPN", "PAFPN", "ChannelMapper")
_STRIDE_PATHS = (
    "rpn_head.anchor_generator.strides",
    "bbox_head.anchor_generator.strides",
    "bbox_head.strides",
)


def resolve_normalization(
    config: ConfigNode, is_explicit: Callable[[str], bool], recorded: ConfigNode | None
) -> None:
    """Give ImageNet weights their own normalization in place of an inherited one, such as Caffe's.

    A resumed run keeps the normalization in its `recorded` config.
    """
    preprocessor = get_by_path(config, _PREPROCESSOR)
    backbone = get_by_path(config, "model.backbone") or {}
    is_imagenet = backbone.get("pretrained") == "imagenet" and not backbone.get("init_cfg")
    paths = {key: f"{_PREPROCESSOR}.{key}" for key in _IMAGENET_NORMALIZATION}
    if not (preprocessor and is_imagenet) or any(map(is_explicit, paths.values())):
        return
    for key, path in paths.items():
        value = get_recorded_number(recorded, path) if recorded else _IMAGENET_NORMALIZATION[key]
        if value is not None:
            preprocessor[key] = value


def require_matching_pyramid(model: ConfigNode) -> None:
    """Check that the neck's channels and the heads' strides are those of the backbone's maps."""
    backbone, neck = dict(model.get("backbone") or {}), model.get("neck")
    is_pyramid = isinstance(neck, dict) and get_type_name(neck) in _PYRAMID_TYPES
    if get_type_name(backbone) != "SwinBackbone" or not (neck and is_pyramid):
        return
    for key in ("type", "_scope_", "pretrained", "init_cfg"):
        backbone.pop(key, None)
    swin = resolve_config(backbone.pop("arch", "swin_t"), backbone)
    start = neck.get("start_level", 0)
    channels = [swin.get_channels(stage) for stage in swin.output_stages]
    if neck["in_channels"] != "auto" and as_list(neck["in_channels"])[start:] != channels[start:]:
        raise ConfigError(
            f"model.neck.in_channels is {neck['in_channels']}, and the backbone's maps have "
            f"{channels} channels. Set model.neck.in_channels='auto'."
        )
    for stage in swin.output_stages[start : start + 1]:
        stride = swin.patch_size * 2**stage
        for path in _STRIDE_PATHS:
            strides = as_list(get_by_path(model, path))
            if strides and set(as_list(strides[0])) != {stride}:
                raise ConfigError(
                    f"model.{path} starts at {strides[0]}, and the neck's first map has a stride "
                    f"of {stride}: that of stage {stage}, which the backbone's out_indices="
                    f"{swin.output_stages} and the neck's start_level={start} select. Change one."
                )
