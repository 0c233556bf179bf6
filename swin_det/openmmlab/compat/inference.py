"""Route mmdet's `init_detector` and `DetInferencer` through `restore_detector`.

mmdet 3.3.0 loads non-strictly, so a checkpoint trained on other classes would predict noise.
Without a config, `DetInferencer` also executes the Python text that the checkpoint stores.
A config with another backbone is left to mmdet.
"""

import functools
import inspect
import sys
from pathlib import Path
from typing import Any

from mmengine.config import Config


def patch_init_detector() -> None:
    """Replace `mmdet.apis.init_detector`."""
    module: Any = sys.modules["mmdet.apis.inference"]
    original = module.init_detector

    @functools.wraps(original)
    def init_detector(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments
        config = arguments["config"]
        if isinstance(config, str | Path):
            config = Config.fromfile(config)
        overrides = arguments["cfg_options"] or {}
        if not _has_swin_backbone(config, overrides):
            return original(**arguments | {"config": config})

        from swin_det.openmmlab.restore import resolve_config

        if arguments["checkpoint"] is None:
            resolved = Config(resolve_config({}, config), filename=config.filename)
            return original(**arguments | {"config": resolved})
        model = _restore_model(arguments["checkpoint"], config, overrides, arguments["palette"])
        return model.to(arguments["device"])

    module.init_detector = init_detector
    if hasattr(sys.modules.get("mmdet.apis"), "init_detector"):
        vars(sys.modules["mmdet.apis"])["init_detector"] = init_detector


def patch_det_inferencer() -> None:
    """Replace how `mmdet.apis.DetInferencer` builds its model."""
    inferencer = sys.modules["mmdet.apis.det_inferencer"].DetInferencer
    original_init_model = inferencer._init_model

    def init_model(self: Any, cfg: Any, weights: Any, device: str = "cpu") -> Any:
        # An empty `cfg` must never reach mmengine, which would execute the checkpoint's config.
        if weights is None or (cfg and not _has_swin_backbone(cfg, {})):
            return original_init_model(self, cfg, weights, device)
        model = _restore_model(weights, Config(cfg.to_dict()) if cfg else None, {}, self.palette)
        model.cfg.setdefault("visualizer", {"type": "DetLocalVisualizer"})
        if not model.cfg.get("train_dataloader"):
            # SAHI reads from the training pipeline whether the model predicts masks.
            loading = dict(type="LoadAnnotations", with_mask=bool(model.with_mask))
            dataset = dict(type="CocoDataset", pipeline=[loading])
            model.cfg.train_dataloader = dict(dataset=dataset)
        for key, value in model.cfg.items():  # In place, because the caller keeps using `cfg`.
            cfg[key] = value
        return model.to(device)

    inferencer._init_model = init_model


def _has_swin_backbone(config: Any, overrides: dict[str, Any]) -> bool:
    model = config.get("model") if hasattr(config, "get") else None
    backbone_type = (model or {}).get("backbone", {}).get("type")
    return str(overrides.get("model.backbone.type", backbone_type)).endswith("SwinBackbone")


def _restore_model(checkpoint: Any, config: Any, overrides: dict[str, Any], palette: str) -> Any:
    """Return the model with the `cfg` and `dataset_meta` attributes that mmdet's APIs expect."""
    from mmdet.registry import DATASETS
    from mmengine.registry import init_default_scope

    from swin_det.data import PixelFormat
    from swin_det.errors import CheckpointError
    from swin_det.openmmlab.restore import restore_detector

    init_default_scope("mmdet")  # `inference_detector` builds its pipeline in the current scope.
    restored = restore_detector(checkpoint, config, overrides=overrides)
    if not (pixel_format := PixelFormat.from_config(restored.config.get("pixel_format"))).is_rgb8:
        raise CheckpointError(
            f"This model takes {pixel_format.describe()}, and mmdet's inference functions load "
            "8-bit BGR. Use swin_det.Detector or `swin-det predict`."
        )
    model = restored.model
    model.cfg = Config(restored.config, filename=getattr(config, "filename", None))
    stored_meta = {k.lower(): v for k, v in (restored.meta.get("dataset_meta") or {}).items()}
    if palette == "none":  # mmdet's order of precedence: argument, config, checkpoint.
        dataset = DATASETS.build(dict(model.cfg.test_dataloader.dataset, lazy_init=True))
        palette = dataset.metainfo.get("palette") or stored_meta.get("palette", "random")
    model.dataset_meta = stored_meta | {"classes": restored.classes, "palette": palette}
    return model
