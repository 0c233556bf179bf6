"""Finding, reading and validating datasets. Needs neither torch nor OpenMMLab."""

from swin_det.data.annotations import Annotations, SplitSource
from swin_det.data.check import check_dataset, find_undersized_objects
from swin_det.data.dataset import Dataset, DatasetOptions, load_dataset, open_dataset
from swin_det.data.formats import read_annotations
from swin_det.data.images import read_image
from swin_det.data.pixels import PixelFormat
from swin_det.data.splits import Split, open_split
from swin_det.data.synthetic import generate_shapes
from swin_det.data.validation import Problem

__all__ = [
    "Annotations",
    "Dataset",
    "DatasetOptions",
    "PixelFormat",
    "Problem",
    "Split",
    "SplitSource",
    "check_dataset",
    "find_undersized_objects",
    "generate_shapes",
    "load_dataset",
    "open_dataset",
    "open_split",
    "read_annotations",
    "read_image",
]
