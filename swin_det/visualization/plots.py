"""The report's charts, as SVG. They contain no user text: the HTML page renders the legends."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from swin_det.evaluation import Evaluation, GroundTruth
from swin_det.evaluation.error_analysis import ThresholdCurve
from swin_det.visualization.renderer import get_class_color
from swin_det.visualization.tables import METRIC_TITLES, METRIC_TYPE_TITLES

History = Sequence[Mapping[str, Any]]

METRIC_COLORS = {"bbox": "#0b62d6", "segm": "#d1500b"}
_TOTAL_COLOR = "#1c2128"
_MARKER_COLOR = "#1a7f37"
_MAX_POINTS = 500
_MAX_CLASS_CURVES = 8
_RECALL_THRESHOLDS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Line:
    name: str
    color: str
    x: np.ndarray
    y: np.ndarray
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    svg: bytes
    lines: list[Line]


def iter_charts(history: History, evaluation: Evaluation | None) -> Iterator[Chart]:
    """Yield the loss, validation AP and precision-recall charts for which there is data."""
    loss_keys = dict.fromkeys(key for row in history for key in row if "loss" in key)
    if lines := [
        Line(key, get_line_color(index) if index else _TOTAL_COLOR, *_get_series(history, key))
        for index, key in enumerate(loss_keys)
    ]:
        yield Chart("Training loss", _plot_svg(lines, "step", "loss"), lines)
    if lines := [
        Line(f"{title} {METRIC_TITLES[name]}", METRIC_COLORS[key], xy[0], xy[1], name != "mAP")
        for key, title in METRIC_TYPE_TITLES.items()
        for name in ("mAP", "mAP_50")
        if (xy := _get_series(history, f"coco/{key}_{name}")).size
    ]:
        yield Chart("Validation AP", _plot_svg(lines, "step", "AP"), lines)
    if evaluation is None:
        return
    for iou, curves_by_type in group_pr_curves(evaluation).items():
        for metric_type, curves in curves_by_type.items():
            if lines := _get_pr_lines(curves, evaluation.ground_truth):
                title = f"Precision and recall: {METRIC_TYPE_TITLES[metric_type]}, IoU {iou:g}"
                yield Chart(title, _plot_svg(lines, "recall", "precision"), lines)


def build_threshold_chart(curve: ThresholdCurve, score_threshold: float) -> Chart:
    """Return F1, precision and recall by threshold, with `score_threshold` marked."""
    thresholds = np.linspace(0, 1, _MAX_POINTS)
    indices = np.searchsorted(-curve.scores, -thresholds, "right") - 1
    thresholds, indices = thresholds[indices >= 0], indices[indices >= 0]
    lines = [
        Line("F1", _TOTAL_COLOR, thresholds, curve.f1[indices]),
        Line("precision", METRIC_COLORS["bbox"], thresholds, curve.precision[indices]),
        Line("recall", METRIC_COLORS["segm"], thresholds, curve.recall[indices]),
        Line("best F1", _MARKER_COLOR, np.full(2, score_threshold), np.array([0, 1.02]), True),
    ]
    title = "F1, precision and recall by score threshold"
    return Chart(title, _plot_svg(lines, "score threshold", "value"), lines)


def group_pr_curves(evaluation: Evaluation) -> dict[float, dict[str, np.ndarray]]:
    """Return the `(classes, 101)` precision arrays by IoU threshold, then by metric type."""
    curves: dict[float, dict[str, np.ndarray]] = {}
    for metric_type in METRIC_TYPE_TITLES:
        if metric_type in evaluation.stats:
            for iou, precision in evaluation.stats[metric_type].pr_curves.items():
                curves.setdefault(iou, {})[metric_type] = precision
    return curves


def get_line_color(label: int) -> str:
    """Return a class's color in CSS notation, dark enough for a thin line on white."""
    return "#{:02x}{:02x}{:02x}".format(*get_class_color(label, lightness=0.42))


def format_polyline(precision: np.ndarray) -> str:
    """Return a precision-recall curve as the `points` of a 100×100 SVG polyline."""
    return " ".join(f"{x},{round(100 * (1 - y))}" for x, y in enumerate(precision.tolist()))


def _get_series(history: History, key: str) -> np.ndarray:
    """Return `(2, N)` steps and values, averaged down to at most `_MAX_POINTS`."""
    points = np.array([(row["step"], row[key]) for row in history if key in row], float)
    groups = np.array_split(points, min(len(points), _MAX_POINTS)) if len(points) else []
    return np.array([group.mean(axis=0) for group in groups]).T


def _get_pr_lines(curves: np.ndarray, ground_truth: GroundTruth) -> list[Line]:
    """Return the curves of the most frequent classes, and the mean of all classes."""
    defined = np.flatnonzero(curves[:, 0] >= 0)
    order = np.argsort(-ground_truth.class_counts[defined], kind="stable")
    labels = defined[order][:_MAX_CLASS_CURVES]
    # Among many classes some hues are similar, so the plotted ones take the first colors.
    color_indices = labels if len(curves) <= _MAX_CLASS_CURVES else range(len(labels))
    lines = [
        Line(ground_truth.classes[label], get_line_color(index), _RECALL_THRESHOLDS, curves[label])
        for label, index in zip(labels, color_indices, strict=True)
    ]
    if len(defined) > 1:
        mean = curves[defined].mean(axis=0)
        lines.append(Line("all classes", _TOTAL_COLOR, _RECALL_THRESHOLDS, mean))
    return lines


def _plot_svg(lines: list[Line], x_label: str, y_label: str) -> bytes:
    figure = Figure(figsize=(5.6, 3.4))
    axes = figure.add_axes((0.12, 0.14, 0.85, 0.83), xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    for line in lines:
        style, marker = "--" if line.dashed else "-", "." if len(line.x) < 40 else ""
        axes.plot(line.x, line.y, linestyle=style, marker=marker, color=line.color)
    axes.set_ylim(0, None if y_label == "loss" else 1.02)
    axes.set_xlim(0, None if x_label == "step" else 1)
    axes.locator_params(axis="x", integer=x_label == "step")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
