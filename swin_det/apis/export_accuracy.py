"""The user's data in an export: calibration images, and the AP of an exported file."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from swin_det.apis.detector import Detector
from swin_det.apis.verify_export import open_session, to_graph_input
from swin_det.data import Split, open_dataset
from swin_det.data.images import read_pixels
from swin_det.errors import DatasetError
from swin_det.evaluation import GroundTruth, Predictions, evaluate
from swin_det.openmmlab.limits import get_test_config
from swin_det.ops.mask_pasting import paste_masks
from swin_det.structures.instances import Instances
from swin_det.visualization.tables import METRIC_TYPE_TITLES

MAX_CALIBRATION_IMAGES = 32
MAX_EVALUATION_IMAGES = 200


class ExportData:
    """Evenly spaced images of a dataset's training split and of its validation split."""

    def __init__(self, directory: str | os.PathLike[str], detector: Detector) -> None:
        dataset = open_dataset(Path(directory))
        dataset.require_usable()
        self._detector, self._train, val = detector, dataset.splits["train"], dataset.splits["val"]
        self._val, self._val_indices = val, _select_indices(val, MAX_EVALUATION_IMAGES)
        rows, sizes = val.rows[self._val_indices], val.image_sizes[self._val_indices]
        self._ground_truth = GroundTruth(val.annotations, detector.classes, rows, sizes)
        if not len(self._ground_truth.instances):
            raise DatasetError(
                f"The validation split of {directory} has no instance of the model's classes. "
                "Pass the dataset that it was trained on."
            )

    def iter_calibration_images(self) -> Iterator[np.ndarray]:
        """Yield training images as graph inputs."""
        return self._iter_images(self._train, _select_indices(self._train, MAX_CALIBRATION_IMAGES))

    def measure_ap(self, path: Path) -> dict[str, float]:
        """Return the validation AP of an exported file, by metric type."""
        session, ground_truth, instances = open_session(path), self._ground_truth, {}
        threshold = get_test_config(self._detector.model).get("mask_thr_binary", 0.5)
        images = self._iter_images(self._val, self._val_indices)
        for row, image in zip(ground_truth.rows.tolist(), images, strict=True):
            boxes, scores, labels, *grids = session.run(None, {"image": image})
            masks = None
            if grids:
                tensors = torch.from_numpy(grids[0]), torch.from_numpy(boxes)
                masks = paste_masks(*tensors, len(image), image.shape[1], threshold).to_rles()
            instances[row] = Instances(boxes, labels, scores, masks)
        metric_types = ["bbox", "segm"] if grids and ground_truth.has_masks else ["bbox"]
        evaluation = evaluate(ground_truth, Predictions.from_instances(instances), metric_types)
        return {name: stats.summary["mAP"] for name, stats in evaluation.stats.items()}

    def describe_change(self, before: dict[str, float], after: dict[str, float]) -> str:
        """Return a clause that compares two results of `measure_ap`."""
        changes = (
            f"{METRIC_TYPE_TITLES[name]} AP from {ap:.3f} to {after[name]:.3f} "
            f"({after[name] - ap:+.3f})"
            for name, ap in before.items()
        )
        return f"{' and '.join(changes)}, on {len(self._val_indices):,} validation images"

    def _iter_images(self, split: Split, indices: np.ndarray) -> Iterator[np.ndarray]:
        for index in indices.tolist():
            pixels = read_pixels(split.get_image_path(index), split.get_image_size(index))[0]
            yield to_graph_input(pixels, self._detector.pixel_format)


def _select_indices(split: Split, max_count: int) -> np.ndarray:
    return np.linspace(0, len(split) - 1, min(len(split), max_count)).round().astype(int)
