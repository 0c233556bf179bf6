"""Make mmdet 3.3.0 recognize swin-det's loading transforms, which it finds by their exact type."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

Pipeline = Sequence[Mapping[str, Any]]

_STOCK_TYPES = {"SwinLoadImage": "LoadImageFromFile", "SwinLoadAnnotations": "LoadAnnotations"}


def patch_get_loading_pipeline() -> None:
    """Replace `mmdet.datasets.get_loading_pipeline`, which `analyze_results.py` calls."""
    module: Any = sys.modules["mmdet.datasets.utils"]
    original = module.get_loading_pipeline

    @functools.wraps(original)
    def get_loading_pipeline(pipeline: Pipeline) -> Pipeline:
        stock_pipeline = _to_stock_pipeline(pipeline)
        selected = original(stock_pipeline)
        return [t for t, stock in zip(pipeline, stock_pipeline, strict=True) if stock in selected]

    module.get_loading_pipeline = get_loading_pipeline
    if hasattr(sys.modules.get("mmdet.datasets"), "get_loading_pipeline"):
        vars(sys.modules["mmdet.datasets"])["get_loading_pipeline"] = get_loading_pipeline


def patch_transform_lookup() -> None:
    """Replace the search of `DetInferencer`, which SAHI's subclass calls for its own pipeline."""
    inferencer = sys.modules["mmdet.apis.det_inferencer"].DetInferencer
    original = inferencer._get_transform_idx

    def get_transform_index(self: Any, pipeline_cfg: Pipeline, name: Any) -> int:
        return original(self, _to_stock_pipeline(pipeline_cfg), name)

    inferencer._get_transform_idx = get_transform_index


def _to_stock_pipeline(pipeline: Pipeline) -> Pipeline:
    return [{**item, "type": _STOCK_TYPES.get(item["type"], item["type"])} for item in pipeline]
