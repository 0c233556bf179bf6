"""Box matches at IoU 0.5: the best-F1 score threshold, the confusion matrix and the error types."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from swin_det.evaluation.inputs import GroundTruth, Predictions
from swin_det.evaluation.matching import apply_max_dets, match_predictions

MATCH_IOU = 0.5
BACKGROUND_IOU = 0.1  # A false positive that overlaps no instance this much is on the background.

# TIDE's error types by hotcoco's keys.
ERROR_TYPES = {
    "Cls": "classification",
    "Loc": "localization",
    "Both": "classification and localization",
    "Dupe": "duplicate",
    "Bkg": "background",
    "Miss": "missed",
}


@dataclass(frozen=True)
class MatchCounts:
    """The outcome of matching in one image."""

    true_positives: int
    false_negatives: int
    false_positives: int

    @property
    def error_count(self) -> int:
        return self.false_negatives + self.false_positives

    @property
    def f1(self) -> float:
        total = 2 * self.true_positives + self.error_count
        return 2 * self.true_positives / total if total else 1.0


@dataclass(frozen=True)
class OperatingPoint:
    """A score threshold, and the metrics of the boxes that pass it, pooled over the classes."""

    score_threshold: float
    f1: float
    precision: float
    recall: float


@dataclass(frozen=True, eq=False)
class ThresholdCurve:
    """The metrics of the boxes that score at least each of K distinct `scores`, descending."""

    scores: np.ndarray
    f1: np.ndarray
    precision: np.ndarray
    recall: np.ndarray


class ErrorAnalysis:
    """Which boxes are correct, at any score threshold.

    Matching is greedy by descending score, so one pass gives the matches of every threshold.

    Attributes:
        predictions: The detections within `max_dets` that COCO's rules do not ignore.
        is_true_positive: One flag for each of `predictions`.
        match_scores: For each instance, the score of its detection, or -inf if it has none.
    """

    def __init__(self, ground_truth: GroundTruth, predictions: Predictions, max_dets: int) -> None:
        self.ground_truth, self._max_dets = ground_truth, max_dets
        predictions = apply_max_dets(ground_truth, predictions, max_dets)
        evaluator, _ = match_predictions(
            ground_truth, predictions, "bbox", max_dets, np.array([MATCH_IOU])
        )
        diagnostics = evaluator.image_diagnostics(MATCH_IOU)
        # hotcoco numbers detections and instances from 1, in the order given.
        is_counted = np.zeros(len(predictions), bool)
        is_counted[np.array(list(diagnostics["dt_status"]), int) - 1] = True
        pairs = np.array(list(diagnostics["dt_match"].items()), int).reshape(-1, 2) - 1
        self.predictions = predictions[is_counted]
        self.is_true_positive = np.isin(np.flatnonzero(is_counted), pairs[:, 0])
        self.match_scores = np.full(len(ground_truth.instances), -np.inf)
        self.match_scores[pairs[:, 1]] = predictions.scores[pairs[:, 0]]

    @cached_property
    def curve(self) -> ThresholdCurve:
        order = np.argsort(-self.predictions.scores, kind="stable")
        scores = self.predictions.scores[order]
        ends = np.flatnonzero(np.diff(scores, append=-np.inf))  # Equal scores pass together.
        true_positives, box_counts = np.cumsum(self.is_true_positive[order])[ends], ends + 1
        instance_count = int(self.ground_truth.class_counts.sum())
        return ThresholdCurve(
            scores[ends],
            f1=2 * true_positives / (box_counts + instance_count),
            precision=true_positives / box_counts,
            recall=true_positives / max(instance_count, 1),
        )

    @cached_property
    def best(self) -> OperatingPoint | None:
        """The threshold with the highest F1, or None if no box is correct.

        It lies near the middle of the gap between the last score that passes and the next.
        """
        curve = self.curve
        if not self.is_true_positive.any():
            return None
        index = int(curve.f1.argmax())
        upper = float(curve.scores[index])
        lower = float(curve.scores[index + 1]) if index + 1 < len(curve.scores) else min(upper, 0)
        candidates = (round((lower + upper) / 2, digits) for digits in range(2, 17))
        threshold = next((value for value in candidates if lower < value < upper), upper)
        metrics = (float(values[index]) for values in (curve.f1, curve.precision, curve.recall))
        return OperatingPoint(threshold, *metrics)

    def find_errors(self, score_threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Return which instances are false negatives, and which predictions are false positives."""
        is_missed = (self.match_scores < score_threshold) & ~self.ground_truth.instances["crowd"]
        return is_missed, (self.predictions.scores >= score_threshold) & ~self.is_true_positive

    def count_matches(self, score_threshold: float) -> dict[int, MatchCounts]:
        """Return the counts by image row, for images that have any box."""
        instance_rows = self.ground_truth.instances["image"]
        is_false_negative, is_false_positive = self.find_errors(score_threshold)
        rows_by_outcome = (
            instance_rows[self.match_scores >= score_threshold],
            instance_rows[is_false_negative],
            self.predictions.images[is_false_positive],
        )
        image_count = len(self.ground_truth.sizes)
        counts = np.stack([np.bincount(rows, minlength=image_count) for rows in rows_by_outcome], 1)
        return {
            row: MatchCounts(*counts[row].tolist())
            for row in np.flatnonzero(counts.any(axis=1)).tolist()
        }

    def explain_errors(self, score_threshold: float) -> tuple[np.ndarray, dict[str, int]]:
        """Return the confusion matrix, and the number of errors of each of `ERROR_TYPES`.

        The matrix is `(C + 1, C + 1)`, with true classes as rows and the background last. Its
        matching disregards the classes.
        """
        predictions = self.predictions[self.predictions.scores >= score_threshold]
        # The lower IoU keeps every overlap that matters within one part of a crowded image.
        thresholds = np.array([BACKGROUND_IOU, MATCH_IOU])
        evaluator, _ = match_predictions(
            self.ground_truth, predictions, "bbox", self._max_dets, thresholds
        )
        counts = evaluator.tide_errors(MATCH_IOU, BACKGROUND_IOU)["counts"]
        confusion = evaluator.confusion_matrix(MATCH_IOU, max_det=max(len(predictions), 1))
        error_counts = {name: int(counts[key]) for key, name in ERROR_TYPES.items()}
        return np.asarray(confusion["matrix"], np.int64), error_counts
