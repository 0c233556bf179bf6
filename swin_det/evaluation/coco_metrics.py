"""COCO's average precision and recall, under MMDetection's metric names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from swin_det.evaluation.error_analysis import ErrorAnalysis, OperatingPoint
from swin_det.evaluation.inputs import GroundTruth, Predictions
from swin_det.evaluation.matching import match_predictions

METRIC_TYPES = ("bbox", "segm", "proposal")
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
UNDEFINED = -1.0  # COCO's value for a class or an area range with no instances


@dataclass(frozen=True, eq=False)
class CocoStats:
    """The results for one metric type.

    Attributes:
        summary: `mAP`, `mAP_50`, `mAP_75`, `mAP_s`, ..., `AR@100`, `AR_s@100`, ...
        by_class: The `mAP` entries, each as an array with one value per class.
        pr_curves: By IoU threshold (0.5 and 0.75 if evaluated), `(classes, 101)` precisions.
    """

    summary: dict[str, float]
    by_class: dict[str, np.ndarray]
    pr_curves: dict[float, np.ndarray]


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        ground_truth: The annotations.
        predictions: The detections.
        stats: By metric type.
        max_dets: The limit at which `mAP` was computed.
        image_paths: By image row, where known.
    """

    ground_truth: GroundTruth
    predictions: Predictions
    stats: dict[str, CocoStats]
    max_dets: int
    image_paths: Mapping[int, str] = field(default_factory=dict)

    def get_metrics(self, names: Sequence[str] | None = None) -> dict[str, float]:
        """Return MMDetection's keys: `bbox_mAP`, `segm_mAP_50`, ..., and `AR@100` for proposals.

        Args:
            names: Keys of `CocoStats.summary` to return instead of the default ones.
        """
        metrics = {}
        for metric_type, stats in self.stats.items():
            prefix, default = (
                ("", "AR") if metric_type == "proposal" else (f"{metric_type}_", "mAP")
            )
            selected = names or [name for name in stats.summary if name.startswith(default)]
            metrics.update({prefix + name: stats.summary[name] for name in selected})
        return metrics

    def get_settings(self) -> dict[str, int | str]:
        """Return the settings that two evaluations must share to be comparable."""
        return {"max_dets": self.max_dets, "protocol": self.ground_truth.protocol}

    def get_class_rows(self) -> list[dict[str, str | float]]:
        """Return `name`, `instances`, `bbox_mAP`, ... for each class that has instances."""
        counts = self.ground_truth.class_counts
        return [
            {
                "name": self.ground_truth.classes[label],
                "instances": int(counts[label]),
                **{
                    f"{metric_type}_{name}": float(values[label])
                    for metric_type, stats in self.stats.items()
                    for name, values in stats.by_class.items()
                },
            }
            for label in np.flatnonzero(counts)
        ]

    @cached_property
    def errors(self) -> ErrorAnalysis:
        """The box matches at IoU 0.5, with the best-F1 score threshold."""
        return ErrorAnalysis(self.ground_truth, self.predictions, self.max_dets)

    @property
    def operating_point(self) -> OperatingPoint | None:
        """The best-F1 score threshold, or None if boxes were not evaluated or none is correct."""
        return self.errors.best if self.stats.keys() - {"proposal"} else None


def evaluate(
    ground_truth: GroundTruth,
    predictions: Predictions,
    metric_types: Iterable[str],
    *,
    max_dets: Sequence[int] | None = None,
    iou_thresholds: Sequence[float] | None = None,
) -> Evaluation:
    """Compute COCO's metrics, by LVIS's rules for LVIS annotations.

    Args:
        ground_truth: The annotations.
        predictions: The detections.
        metric_types: Some of `METRIC_TYPES`.
        max_dets: COCO's `maxDets`. As in MMDetection, `mAP` uses the smallest and the other metrics
            the largest. The default is `[ground_truth.default_max_dets]`.
        iou_thresholds: The default is 0.5 to 0.95 in steps of 0.05.
    """
    limits = sorted(max_dets or [ground_truth.default_max_dets])
    thresholds = IOU_THRESHOLDS if iou_thresholds is None else np.array(iou_thresholds, ndmin=1)
    stats = {
        metric_type: _compute_stats(ground_truth, predictions, metric_type, limits, thresholds)
        for metric_type in metric_types
    }
    return Evaluation(ground_truth, predictions, stats, limits[0])


def get_metric_names(max_dets: Sequence[int]) -> list[str]:
    """Return the keys of `CocoStats.summary`. LVIS adds `mAP_r`, `mAP_c` and `mAP_f`."""
    precision_names = ["mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l"]
    area_recall_names = [f"AR_{area}@{max(max_dets)}" for area in "sml"]
    return precision_names + [f"AR@{limit}" for limit in sorted(max_dets)] + area_recall_names


def _compute_stats(
    ground_truth: GroundTruth,
    predictions: Predictions,
    metric_type: str,
    limits: list[int],
    thresholds: np.ndarray,
) -> CocoStats:
    @cache
    def accumulate(limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `(IoU, recall, class, area)` precisions and `(IoU, class, area)` recalls."""
        evaluator, _ = match_predictions(ground_truth, predictions, metric_type, limit, thresholds)
        evaluator.accumulate()
        arrays = evaluator.eval
        assert arrays is not None
        return np.asarray(arrays["precision"])[..., 0], np.asarray(arrays["recall"])[..., 0]

    # All limits above the largest number of detections in an image give the same result.
    max_count = int(np.bincount(predictions.images).max(initial=1))
    precisions, recalls = zip(*(accumulate(min(limit, max_count)) for limit in limits), strict=True)
    precision = precisions[-1]
    arrays = [
        precisions[0][..., 0],
        *(precision[np.isclose(thresholds, iou)][..., 0] for iou in (0.5, 0.75)),
        *(precision[..., area] for area in (1, 2, 3)),
        *(recall[..., 0] for recall in recalls),
        *(recalls[-1][..., area] for area in (1, 2, 3)),
    ]
    arrays_by_name = dict(zip(get_metric_names(limits), arrays, strict=True))
    summary = {name: float(_mean_of_defined(array)) for name, array in arrays_by_name.items()}
    by_class = {}
    if metric_type != "proposal":
        by_class = {
            name: _mean_of_defined(array, axis=(0, 1))
            for name, array in arrays_by_name.items()
            if name.startswith("mAP")
        }
        summary.update(_average_by_frequency(ground_truth, by_class["mAP"]))
    curve_indices = np.flatnonzero(np.isin(thresholds.round(6), (0.5, 0.75))).tolist() or [0]
    pr_curves = {
        round(float(thresholds[i]), 6): precision[i, :, :, 0].T.copy() for i in curve_indices
    }
    return CocoStats(summary, by_class, pr_curves)


def _average_by_frequency(ground_truth: GroundTruth, class_aps: np.ndarray) -> dict[str, float]:
    """Return LVIS's AP of rare, common and frequent classes; nothing for other annotations."""
    annotations = ground_truth.annotations
    if annotations.lvis is None:
        return {}
    labels = annotations.categories.get_label_map(ground_truth.classes)
    frequencies = np.array(annotations.lvis.frequencies)
    return {
        f"mAP_{group}": float(
            _mean_of_defined(class_aps[labels[(frequencies == group) & (labels >= 0)]])
        )
        for group in "rcf"
    }


def _mean_of_defined(values: np.ndarray, axis: tuple[int, ...] | None = None) -> np.ndarray:
    is_defined = values > UNDEFINED
    counts = is_defined.sum(axis)
    return np.where(
        counts, np.where(is_defined, values, 0).sum(axis) / np.maximum(counts, 1), UNDEFINED
    )
