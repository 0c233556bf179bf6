"""The twin of one of our configs that is made of MMDetection's own parts only."""

from collections.abc import Mapping
from typing import Any

from swin_det.model_zoo import get_architecture

STOCK_TYPES = {
    "SwinCascadeRoIHead": "CascadeRoIHead",
    "SwinConv2d": "Conv2d",
    "SwinFPN": "FPN",
    "SwinMaskHead": "FCNMaskHead",
    "SwinMaxIoUAssigner": "MaxIoUAssigner",
    "SwinRPNHead": "RPNHead",
    "SwinRetinaHead": "RetinaHead",
    "SwinRoIExtractor": "SingleRoIExtractor",
    "SwinRoIHead": "StandardRoIHead",
    "SwinShared2FCBBoxHead": "Shared2FCBBoxHead",
    "SwinShared4Conv1FCBBoxHead": "Shared4Conv1FCBBoxHead",
}


def replace_types(config: Any, types: Mapping[str, str] = STOCK_TYPES) -> Any:
    """A copy of any part of a config, with each of `types` replaced."""
    if isinstance(config, Mapping):
        return {key: replace_types(value, types) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return type(config)(replace_types(value, types) for value in config)
    return types.get(config, config) if isinstance(config, str) else config


def build_stock_config(model: Mapping[str, Any]) -> dict[str, Any]:
    """A Swin V1 detector's config with MMDetection's backbone and heads, and no weights."""
    stock = replace_types(model)
    options = stock["backbone"]
    shape = get_architecture(options.pop("arch", "swin_t"))
    options.pop("pretrained", None)
    fields = {
        name: getattr(shape, name) for name in ("embed_dims", "depths", "num_heads", "window_size")
    }
    backbone = stock["backbone"] = {**fields, **options, "type": "SwinTransformer"}
    stages = backbone.get("out_indices", range(4))
    stock["neck"]["in_channels"] = [backbone["embed_dims"] * 2**stage for stage in stages]
    return stock
