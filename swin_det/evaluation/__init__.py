"""Evaluating predictions against ground truth with COCO's and LVIS's metrics."""

from swin_det.evaluation.coco_metrics import Evaluation, evaluate
from swin_det.evaluation.inputs import GroundTruth, Predictions
from swin_det.evaluation.results import evaluate_results, read_results

__all__ = [
    "Evaluation",
    "GroundTruth",
    "Predictions",
    "evaluate",
    "evaluate_results",
    "read_results",
]
