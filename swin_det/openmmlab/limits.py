"""A built model's proposal and detection limits: setting them, and raising them when saturated."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from swin_det.openmmlab.config.resolve import PROPOSALS_PER_INSTANCE

MAX_LIMIT = 16_384  # Growth stops here, which bounds the memory of the RoI heads.
DETECTIONS_PER_INSTANCE = 2

_LIMIT_KEYS = ("nms_pre", "max_per_img")


def get_test_config(model: Any) -> dict[str, Any]:
    """Return the `test_cfg` dict that the model's last head reads, for example `score_thr` from."""
    heads = (getattr(model, name, None) for name in ("roi_head", "bbox_head"))
    return next(filter(None, (getattr(head, "test_cfg", None) for head in heads)), {})


def get_instance_capacity(model: Any) -> float:
    """Return the number of objects in an image above which a limit costs recall.

    It is infinite for a detector without NMS, whose limit is its number of queries.
    """
    configs = _get_limited_configs(model)
    ratios = {"rpn": PROPOSALS_PER_INSTANCE, "output": DETECTIONS_PER_INSTANCE}
    capacities = (config["max_per_img"] / ratios[name] for name, config in configs.items())
    return min(capacities, default=float("inf"))


def set_detection_limit(model: Any, max_detections: int) -> None:
    """Set `max_per_img`, and raise the earlier limits so that they can supply that many."""
    candidate_count = min(PROPOSALS_PER_INSTANCE * max_detections, MAX_LIMIT)
    for name, config in _get_limited_configs(model).items():
        for key in _LIMIT_KEYS:
            if (config.get(key) or 0) > 0:
                config[key] = max(config[key], candidate_count, max_detections)
        if name == "output":
            config["max_per_img"] = max_detections


@contextmanager
def multiply_limits(model: Any, factor: int) -> Iterator[None]:
    """Multiply every limit, up to `MAX_LIMIT`, within the block.

    The same objects are put back, so CUDA graphs of the usual limits stay valid.
    """
    originals = [
        (config, key, config[key])
        for config in _get_limited_configs(model).values()
        for key in _LIMIT_KEYS
        if (config.get(key) or 0) > 0  # mmdet writes "no limit" as -1.
    ]
    try:
        for config, key, limit in originals:
            config[key] = max(limit, min(limit * factor, MAX_LIMIT))
        yield
    finally:
        for config, key, limit in originals:
            config[key] = limit


def _get_limited_configs(model: Any) -> dict[str, dict[str, Any]]:
    configs = {
        "rpn": getattr(getattr(model, "rpn_head", None), "test_cfg", None) or {},
        "output": get_test_config(model),
    }
    return {
        name: config
        for name, config in configs.items()
        if "nms" in config and (config.get("max_per_img") or 0) > 0
    }
