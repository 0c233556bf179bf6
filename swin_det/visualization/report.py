"""A run's report: one self-contained HTML file without scripts."""

import base64
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from swin_det.data.images import read_image
from swin_det.errors import DatasetError
from swin_det.evaluation.coco_metrics import Evaluation
from swin_det.evaluation.error_analysis import MatchCounts
from swin_det.utils.files import write_atomically
from swin_det.visualization.plots import (
    METRIC_COLORS,
    History,
    build_threshold_chart,
    format_polyline,
    get_line_color,
    group_pr_curves,
    iter_charts,
)
from swin_det.visualization.renderer import DEFAULT_DRAW_THRESHOLD, draw_instances
from swin_det.visualization.tables import get_class_cells, get_summary_cells

_EXAMPLE_COUNT = 4  # each of the best and the worst images
_EXAMPLE_SIDE = 640
_MAX_CONFUSION_CLASSES = 16


@dataclass(frozen=True)
class _Example:
    name: str
    counts: MatchCounts
    ground_truth: Image.Image
    prediction: Image.Image


def write_report(
    path: str | os.PathLike[str],
    *,
    title: str,
    metadata: Mapping[str, Any] | None = None,
    history: History = (),
    evaluation: Evaluation | None = None,
) -> None:
    """Write the report atomically.

    Args:
        path: The HTML file.
        title: The page's heading.
        metadata: Names and values to list under the heading.
        history: Logged rows, each with a "step" and with losses or `coco/...` metrics.
        evaluation: The source of the metrics, precision-recall curves and example images.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("swin_det.visualization"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(jpeg=_to_jpeg_uri, svg=partial(_to_data_uri, "svg+xml"))
    page = environment.get_template("report.html").render(
        title=title,
        metadata=metadata or {},
        charts=list(iter_charts(history, evaluation)),
        metric_colors=METRIC_COLORS,
        results=None if evaluation is None else _build_results_context(evaluation),
    )
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _build_results_context(evaluation: Evaluation) -> dict[str, Any]:
    headings, rows = get_class_cells(evaluation)
    pr_curves = group_pr_curves(evaluation)
    labels = np.flatnonzero(evaluation.ground_truth.class_counts).tolist()
    classes = [
        {
            "cells": cells,
            "color": get_line_color(label),
            "curves": [
                {
                    metric_type: format_polyline(precision[label])
                    for metric_type, precision in curves_by_type.items()
                    if precision[label, 0] >= 0
                }
                for curves_by_type in pr_curves.values()
            ],
        }
        for label, cells in zip(labels, rows, strict=True)
    ]
    best = evaluation.operating_point
    score_threshold = best.score_threshold if best else DEFAULT_DRAW_THRESHOLD
    return {
        "summary": get_summary_cells(evaluation),
        "class_headings": [*headings, *(f"IoU {iou:g}" for iou in pr_curves)],
        "classes": classes,
        "score_threshold": score_threshold,
        "errors": best and _build_errors_context(evaluation, score_threshold),
        "examples": _select_examples(evaluation, score_threshold),
    }


def _build_errors_context(evaluation: Evaluation, score_threshold: float) -> dict[str, Any]:
    matrix, error_counts = evaluation.errors.explain_errors(score_threshold)
    totals = (matrix.sum(axis=0) + matrix.sum(axis=1))[:-1]
    used_labels = np.flatnonzero(totals)
    confusion_counts = (totals - 2 * matrix.diagonal()[:-1])[used_labels]
    order = np.argsort(-confusion_counts, kind="stable")
    labels = sorted(used_labels[order[:_MAX_CONFUSION_CLASSES]].tolist())
    indices = [*labels, -1]
    counts = matrix[np.ix_(indices, indices)]
    fractions = counts / matrix[indices].sum(axis=1, keepdims=True).clip(min=1)
    return {
        "best": evaluation.operating_point,
        "chart": build_threshold_chart(evaluation.errors.curve, score_threshold),
        "counts": error_counts,
        "names": [evaluation.ground_truth.classes[label] for label in labels],
        "omitted_class_count": len(used_labels) - len(labels),
        "matrix": [list(zip(*rows, strict=True)) for rows in zip(counts, fractions, strict=True)],
    }


def _select_examples(evaluation: Evaluation, score_threshold: float) -> dict[str, list[_Example]]:
    """Return the best and worst images by box F1. Ties prefer images with more boxes."""
    counts = evaluation.errors.count_matches(score_threshold)
    rows = [row for row in counts if row in evaluation.image_paths]
    rows.sort(key=lambda row: (counts[row].f1, -counts[row].error_count, row))
    worst = [row for row in rows[: min(len(rows) // 2, _EXAMPLE_COUNT)] if counts[row].error_count]
    best = sorted(rows[len(worst) :], key=lambda r: (-counts[r].f1, -counts[r].true_positives))
    return {
        heading: list(_draw_examples(evaluation, {r: counts[r] for r in selected}, score_threshold))
        for heading, selected in (("Best", best[:_EXAMPLE_COUNT]), ("Worst", worst))
    }


def _draw_examples(
    evaluation: Evaluation, counts_by_row: dict[int, MatchCounts], score_threshold: float
) -> Iterator[_Example]:
    ground_truth, predictions = evaluation.ground_truth, evaluation.errors.predictions
    is_false_negative, is_false_positive = evaluation.errors.find_errors(score_threshold)
    draw = partial(
        draw_instances,
        classes=ground_truth.classes,
        score_threshold=score_threshold,
        max_side=_EXAMPLE_SIDE,
        min_side=_EXAMPLE_SIDE,
    )
    for row, counts in counts_by_row.items():
        try:
            image = read_image(evaluation.image_paths[row], tuple(ground_truth.sizes[row].tolist()))
        except DatasetError:
            continue  # An image deleted since the evaluation must not cost the report.
        false_negatives = is_false_negative[ground_truth.instances["image"] == row]
        false_positives = is_false_positive[predictions.images == row]
        yield _Example(
            ground_truth.annotations.images.names[row],
            counts,
            draw(image, ground_truth.get_instances(row), is_error=false_negatives),
            draw(image, predictions.get_instances(row), is_error=false_positives),
        )


def _to_jpeg_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88, subsampling=0)
    return _to_data_uri("jpeg", buffer.getvalue())


def _to_data_uri(image_type: str, content: bytes) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"
