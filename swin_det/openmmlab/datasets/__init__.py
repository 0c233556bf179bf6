"""The dataset, loading transforms and metric that connect `swin_det.data` to MMDetection."""

from swin_det.openmmlab.datasets.crop import SwinObjectCrop
from swin_det.openmmlab.datasets.dataset import (
    SwinCocoDataset,
    SwinShapesDataset,
    get_dataset_options,
    get_metric_options,
    get_split_source,
)
from swin_det.openmmlab.datasets.loading import SwinLoadAnnotations, SwinLoadImage
from swin_det.openmmlab.datasets.metric import SwinCocoMetric, to_instances
from swin_det.openmmlab.datasets.preprocessor import SwinDataPreprocessor

__all__ = [
    "SwinCocoDataset",
    "SwinCocoMetric",
    "SwinDataPreprocessor",
    "SwinLoadAnnotations",
    "SwinLoadImage",
    "SwinObjectCrop",
    "SwinShapesDataset",
    "get_dataset_options",
    "get_metric_options",
    "get_split_source",
    "to_instances",
]
