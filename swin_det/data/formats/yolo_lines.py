"""Parsing YOLO label lines, and detecting extra columns that would be read as polygons."""

from collections.abc import Container

import numpy as np

from swin_det.data.formats.common import AnnotationBuilder

# Boxes may extend past the image. Values beyond this range are in another unit, such as pixels.
_MIN_COORDINATE, _MAX_COORDINATE = -0.5, 1.5
_TOLERANCE = 0.01
_MAX_SAMPLED_LINES = 1000
_COLUMN_ADVICE = (
    "remove confidence and track id columns, and for keypoints add kpt_shape to the YAML"
)


def parse_line(fields: list[str], indices: Container[int]) -> tuple[int, list[float]]:
    """Return the class index and coordinates. A `ValueError` completes "label lines that"."""
    try:
        index, *values = map(float, fields)
    except ValueError:
        raise ValueError("are not space-separated numbers with decimal points") from None
    if len(values) < 4 or len(values) % 2:
        advice = f"; {_COLUMN_ADVICE}" if len(values) > 4 else ""
        raise ValueError(
            f"are not a class and a box (5 values) or a polygon (7, 9, ... values){advice}"
        )
    if index not in indices:
        raise ValueError("have a class index that is not among the names")
    if not all(_MIN_COORDINATE <= value <= _MAX_COORDINATE for value in values):
        starts_with_box = all(0 <= value <= 1 for value in values[:4])
        advice = f"; {_COLUMN_ADVICE}" if starts_with_box else ""
        raise ValueError(f"have coordinates that are not fractions of the image size{advice}")
    return int(index), values


class ColumnCheck:
    """Detects a split whose lines are all a box with extra columns, from its first lines."""

    def __init__(self) -> None:
        self._rows: list[list[float]] = []

    def add_line(self, values: list[float]) -> None:
        """Record the coordinates of a valid line."""
        if len(self._rows) < _MAX_SAMPLED_LINES:
            self._rows.append(values)

    def report(self, builder: AnnotationBuilder) -> None:
        """Add a problem if the recorded lines are unlikely to be polygons."""
        if len(set(map(len, self._rows))) != 1 or len(self._rows[0]) == 4:
            return
        rows = np.array(self._rows)
        center, size, extra = rows[:, None, :2], rows[:, None, 2:4], rows[:, 4:]
        if _has_integer_columns(extra):
            builder.report_fatal(
                f"every label line has {rows.shape[1] + 1} values, and looks like a box with "
                f"keypoints or a track id instead of a polygon: {_COLUMN_ADVICE}."
            )
            return
        points, radius = extra.reshape(len(rows), -1, 2), size / 2 + _TOLERANCE
        is_keypoint = (np.abs(points - center) <= radius).all(axis=2) | (points == 0).all(axis=2)
        # In a polygon, `size` is the second vertex, which lies among the other vertices.
        is_size_outside = (np.abs(size - center) > radius).any(axis=2)
        if is_keypoint.mean() > 0.95 and is_size_outside.mean() > 0.5:
            builder.report(
                "label lines that are read as polygons but look like a box with keypoints; for "
                "keypoints add kpt_shape to the YAML",
                f"all lines of {rows.shape[1] + 1} values",
                blocking=False,
            )


def _has_integer_columns(extra: np.ndarray) -> bool:
    """Return whether `(lines, K)` values after a box have a track id or visibility flags."""
    if extra.shape[1] == 2:
        return bool((extra[:, 1] % 1 == 0).all())
    return extra.shape[1] % 3 == 0 and bool((extra[:, 2::3] % 1 == 0).all())
