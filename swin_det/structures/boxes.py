"""Conversions and predicates for `(N, 4)` box arrays.

Boxes are in COCO's `x, y, width, height` format unless a name says otherwise. NaN marks a missing
box. Image sizes are `(N, 2)` arrays of width and height.
"""

import numpy as np

_TOLERANCE = 2  # pixels by which annotation tools disagree on a box's edge


def xywh_to_xyxy(boxes: np.ndarray) -> np.ndarray:
    """Convert to `x1, y1, x2, y2`."""
    return np.concatenate([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], axis=1)


def xyxy_to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert from `x1, y1, x2, y2`, as float64."""
    converted = np.array(boxes, np.float64).reshape(-1, 4)
    converted[:, 2:] -= converted[:, :2]
    return converted


def flip_negative_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the same regions with non-negative widths and heights."""
    return np.concatenate([boxes[:, :2] + boxes[:, 2:].clip(max=0), np.abs(boxes[:, 2:])], axis=1)


def compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection areas of two broadcastable `(..., 4)` arrays of xyxy boxes."""
    upper = np.minimum(first[..., 2:], second[..., 2:])
    sides = (upper - np.maximum(first[..., :2], second[..., :2])).clip(min=0)
    return sides[..., 0] * sides[..., 1]


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the areas of `(..., 4)` xyxy boxes."""
    return compute_intersections(boxes, boxes)


def compute_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the `(N, M)` IoUs of xyxy boxes; 0 for two empty ones."""
    intersections = compute_intersections(first[:, None], second)
    unions = compute_areas(first)[:, None] + compute_areas(second) - intersections
    return intersections / np.where(unions > 0, unions, 1)


def has_positive_size(boxes: np.ndarray) -> np.ndarray:
    """Return which boxes are finite and have a positive width and height."""
    return np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > 0).all(axis=1)


def has_low_iou(boxes: np.ndarray, other_boxes: np.ndarray) -> np.ndarray:
    """Return which pairs have an IoU under 0.5, allowing for rounding."""
    margin = np.array([-1, -1, 1, 1]) * _TOLERANCE
    first, second = xywh_to_xyxy(boxes) + margin, xywh_to_xyxy(other_boxes) + margin
    with np.errstate(over="ignore", invalid="ignore"):
        intersections = compute_intersections(first, second)
        area_sums = compute_intersections(first, first) + compute_intersections(second, second)
        return 2 * intersections < area_sums - intersections


def exceeds_image(boxes: np.ndarray, image_sizes: np.ndarray, fraction: float = 0.25) -> np.ndarray:
    """Return which boxes have more than `fraction` of a side past the right or bottom edge."""
    return (boxes[:, :2] + (1 - fraction) * boxes[:, 2:] > image_sizes + _TOLERANCE).any(axis=1)


def is_normalized(boxes: np.ndarray) -> np.ndarray:
    """Return which boxes have no value above 1, like fractions of the image size."""
    return (np.abs(boxes) <= 1.01).all(axis=1) & has_positive_size(boxes)


def is_valid_xyxy(boxes: np.ndarray) -> np.ndarray:
    """Return which rows are also valid when read as `x1, y1, x2, y2`."""
    return np.all(boxes[:, 2:] >= boxes[:, :2], axis=1)


def is_trainable(boxes: np.ndarray, image_sizes: np.ndarray) -> np.ndarray:
    """Apply MMDetection's filter: at least one pixel on each side, and partly inside the image."""
    is_inside = (boxes[:, :2] < image_sizes) & (boxes[:, :2] + boxes[:, 2:] > 0)
    return (is_inside & (boxes[:, 2:] >= 1)).all(axis=1)
