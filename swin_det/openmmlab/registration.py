"""Extend mmdet's registries with swin-det's types and with `neck.in_channels="auto"`."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from mmengine.registry import MODELS as ROOT_MODELS
from mmengine.registry import Registry

from swin_det.errors import ConfigError

# Inference looks types up only in these registries, so they do not import the training code.
_INFERENCE_REGISTRIES = (
    "DATASETS",
    "METRICS",
    "MODELS",
    "TASK_UTILS",
    "TRANSFORMS",
    "VISBACKENDS",
    "VISUALIZERS",
)


def extend_registries() -> None:
    """Make each registry import swin-det's modules before its next lookup.

    Those modules register their types when imported. They import most of mmdet, hence the delay.
    """
    registries = vars(sys.modules["mmdet.registry"])
    for name, registry in registries.items():
        if isinstance(registry, Registry) and registry.scope == "mmdet":
            packages = ["datasets", "models"]
            if name not in _INFERENCE_REGISTRIES:
                packages.append("training")
            # mmengine 0.10.7 accepts `locations` only in the registry's constructor.
            registry._locations = [*registry._locations, *(f"{__package__}.{p}" for p in packages)]
            registry._imported = False
    # swin-det's configs leave the visualizer's name to the runner. mmdet's scripts have no runner.
    visualizers = registries["VISUALIZERS"]
    visualizers.build_func = partial(visualizers.build_func, default_args={"name": "visualizer"})
    # The runner builds through mmengine's registry, the inference functions through mmdet's.
    for models in (ROOT_MODELS, registries["MODELS"]):
        models.build_func = partial(_build_with_auto_channels, models.build_func)


def _build_with_auto_channels(
    build: Callable[..., Any], config: Any, *args: Any, **kwargs: Any
) -> Any:
    """Call `build`, after replacing a detector's `neck.in_channels="auto"` with its backbone's."""
    necks = config.get("neck") if isinstance(config, Mapping) and "backbone" in config else None
    neck = necks[0] if isinstance(necks, list) and necks else necks
    if not isinstance(neck, Mapping) or neck.get("in_channels") != "auto":
        return build(config, *args, **kwargs)
    backbone = kwargs["registry"].build(config["backbone"])
    if not hasattr(backbone, "channels"):
        raise ConfigError(
            f"model.neck.in_channels is 'auto', but {type(backbone).__name__} does not declare "
            "its channels. Set model.neck.in_channels to the list of its output channels."
        )
    neck = {**neck, "in_channels": list(backbone.channels)}
    config = config.copy()
    config["neck"] = [neck, *necks[1:]] if isinstance(necks, list) else neck
    config["backbone"] = {"type": lambda: backbone}
    return build(config, *args, **kwargs)
