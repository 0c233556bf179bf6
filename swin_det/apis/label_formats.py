"""Detections as CSV rows and as YOLO labels."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import yaml

from swin_det.apis.detections import Detections
from swin_det.structures.masks import RLEMasks

CSV_COLUMNS = ("file_name", "page", "frame", "time", "class", "score", "x1", "y1", "x2", "y2")

_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
_POLYGON_TOLERANCE = 0.7  # pixels


def format_csv_header() -> str:
    """Return the first line, with the byte order mark by which Excel recognizes UTF-8."""
    return "\ufeff" + ",".join(CSV_COLUMNS) + "\r\n"


def format_csv_rows(detections: Detections, file_name: str, position: Mapping[str, Any]) -> str:
    """Return one line of `CSV_COLUMNS` for each detection."""
    buffer = io.StringIO()
    source = [_escape_formula(file_name), *(position.get(key) for key in CSV_COLUMNS[1:4])]
    columns = detections.names, detections.scores.tolist(), detections.boxes.tolist()
    csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [*source, _escape_formula(name), round(score, 4), *(round(value, 2) for value in box)]
        for name, score, box in zip(*columns, strict=True)
    )
    return buffer.getvalue()


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe where a spreadsheet would evaluate the text, or strip an apostrophe."""
    is_unsafe = text.lstrip().startswith(_FORMULA_PREFIXES) or text.startswith(("\t", "\r", "'"))
    return f"'{text}" if is_unsafe else text


def format_yolo_classes(classes: Sequence[str]) -> str:
    """Return a `data.yaml` with the name of each label."""
    return yaml.safe_dump({"names": dict(enumerate(classes))}, allow_unicode=True)


def format_yolo_boxes(detections: Detections) -> str:
    """Return `label x_center y_center width height` lines, as fractions of the image size."""
    corners = (detections.boxes.reshape(-1, 2, 2) / detections.size).clip(0, 1)
    rows = np.hstack([corners.mean(axis=1), corners[:, 1] - corners[:, 0]])
    return _format_yolo_lines(detections.labels, rows)


def format_yolo_polygons(detections: Detections) -> str:
    """Return `label x y x y ...` lines: each mask's largest outline, or else its box's."""
    polygons = (_find_outline(detections, index) for index in range(len(detections)))
    rows = ((polygon / detections.size).clip(0, 1).ravel() for polygon in polygons)
    return _format_yolo_lines(detections.labels, rows)


def _format_yolo_lines(labels: np.ndarray, rows: Iterable[np.ndarray]) -> str:
    return "".join(
        f"{label} {' '.join(f'{value:.6f}' for value in row)}\n"
        for label, row in zip(labels.tolist(), rows, strict=True)
    )


def _find_outline(detections: Detections, index: int) -> np.ndarray:
    """Return `(K, 2)` vertices in pixels."""
    if detections.masks is not None and (rle := detections.masks[index]) is not None:
        patch, left, top = RLEMasks.from_rles([rle], *rle["size"]).patch(0)
        if patch.size:
            # Contours join pixel centers. At four times the size, those nearly lie on the edges.
            pixels = np.ascontiguousarray(patch, np.uint8).repeat(4, axis=0).repeat(4, axis=1)
            contours, _ = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            contour = max(contours, key=cv2.contourArea)
            vertices = cv2.approxPolyDP(contour, 4 * _POLYGON_TOLERANCE, closed=True)
            return ((vertices if len(vertices) >= 3 else contour)[:, 0] + 0.5) / 4 + (left, top)
    return detections.boxes[index][[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
