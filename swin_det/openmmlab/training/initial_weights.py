"""Selecting the weights that a training run starts from, and recording the selection."""

import logging
from typing import Any

from swin_det.checkpoint.downloads import download_detector
from swin_det.data import PixelFormat
from swin_det.errors import CheckpointError, ConfigError
from swin_det.model_zoo import DETECTORS, ZooDetector, find_detector
from swin_det.openmmlab.config.dump import redact_paths
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.tree import ConfigNode, get_by_path, get_type_name
from swin_det.openmmlab.training.distributed import run_on_rank_zero

logger = logging.getLogger(__name__)

FALLBACK_TIMEOUT_SECONDS = 5.0

_WEIGHT_PATHS = ("load_from", "model.backbone.pretrained", "model.backbone.init_cfg")
# These backbone options change no weight's meaning, or only one that loading adapts.
_COMPATIBLE_BACKBONE_KEYS = frozenset(
    {"type", "arch", "pretrained", "in_channels", "frozen_stages", "with_cp", "attention"}
    | {"drop_rate", "attn_drop_rate", "drop_path_rate"}
)


def resolve_initial_weights(
    config: ConfigNode, source: LoadedConfig, recorded: ConfigNode | None
) -> None:
    """Apply `prefer_coco_weights` and `freeze_first_stage`, and set `initial_weights`.

    Args:
        config: The resolved config, which is modified.
        source: The unresolved config with its `--cfg-options`.
        recorded: The config of the checkpoint being resumed. Its description is kept, and nothing
            is downloaded.
    """
    prefers_coco = config.pop("prefer_coco_weights", False)
    freezes = config.pop("freeze_first_stage", None)
    if freezes is False and (get_by_path(config, "model.backbone.frozen_stages") or 0) > 0:
        raise ConfigError(
            "freeze_first_stage=False contradicts model.backbone.frozen_stages, which this config "
            "or the resumed run sets. Start a new run of finetune.py, with --load-from if needed."
        )
    config.pop("initial_weights", None)
    if recorded is not None:
        if isinstance(description := recorded.get("initial_weights"), str):
            config["initial_weights"] = description
        if not config.get("load_from") and find_detector(recorded.get("load_from")):
            config["load_from"] = recorded["load_from"]
        return
    fallback_reason = ""
    if prefers_coco and not config.get("load_from") and _has_default_weights(config, source):
        detector = _find_matching_detector(config["model"])
        if detector is None:
            fallback_reason = " (no COCO detector matches this model)"
        elif run_on_rank_zero(lambda: _try_download(detector)):
            config["load_from"] = detector.name
        else:
            fallback_reason = f" ({detector.name} could not be downloaded)"
    if description := _describe_weights(config):
        config["initial_weights"] = description + fallback_reason
    if freezes and _has_pretrained_first_stage(config):
        config["model"]["backbone"].setdefault("frozen_stages", 1)


def _has_pretrained_first_stage(config: ConfigNode) -> bool:
    """Return whether the first stage starts from weights that suit the config's pixels."""
    backbone = get_by_path(config, "model.backbone") or {}
    is_standard = get_type_name(backbone) == "SwinBackbone" and "patch_size" not in backbone
    has_weights = any(get_by_path(config, path) for path in _WEIGHT_PATHS)
    return (
        is_standard and has_weights and PixelFormat.from_config(config.get("pixel_format")).is_rgb8
    )


def _has_default_weights(config: ConfigNode, source: LoadedConfig) -> bool:
    is_imagenet = get_by_path(config, "model.backbone.pretrained") == "imagenet"
    return is_imagenet and not any(map(source.is_explicit, _WEIGHT_PATHS))


def _find_matching_detector(model: ConfigNode) -> ZooDetector | None:
    """Return the zoo's first detector with the backbone of `model`, if that is a two-stage one."""
    backbone = model["backbone"]
    if get_type_name(backbone) != "SwinBackbone" or backbone.keys() - _COMPATIBLE_BACKBONE_KEYS:
        return None
    if not (model.get("rpn_head") and model.get("roi_head")):
        return None
    return next((entry for entry in DETECTORS.values() if entry.arch == backbone.get("arch")), None)


def _try_download(detector: ZooDetector) -> bool:
    """Return whether the detector's file is in the cache after one download at most."""
    try:
        download_detector(detector, FALLBACK_TIMEOUT_SECONDS)
    except CheckpointError as error:
        logger.warning("Starting from ImageNet weights, not from a COCO detector. %s", error)
        return False
    return True


def _describe_weights(config: ConfigNode) -> str:
    """Return a description without local paths, or "" for another library's backbone."""
    if load_from := config.get("load_from"):
        return f"detector {redact_paths(str(load_from))}"
    backbone: dict[str, Any] = get_by_path(config, "model.backbone") or {}
    if get_type_name(backbone) != "SwinBackbone" or backbone.get("init_cfg"):
        return ""
    pretrained = backbone.get("pretrained")
    if pretrained is None:
        return "random"
    if pretrained == "imagenet":
        return "ImageNet backbone"
    return f"backbone {redact_paths(str(pretrained))}"
