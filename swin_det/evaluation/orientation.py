"""Transforming predictions from the upright image to the pixels that were annotated."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from swin_det.data.annotations import ImageRecords
from swin_det.data.images import (
    TRANSPOSED_ORIENTATIONS,
    X_FLIPPED_ORIENTATIONS,
    Y_FLIPPED_ORIENTATIONS,
)
from swin_det.data.json_files import Record, to_float_array
from swin_det.data.validation import MAX_SIDE, Problem, raise_if_any, report_problem
from swin_det.evaluation.inputs import Predictions
from swin_det.structures.masks import RLE, RLEMasks, encode_patch

# The keys with which a results entry describes its coordinate frame.
FRAME_KEYS = ("image_width", "image_height", "exif_orientation")


@dataclass(frozen=True, eq=False)
class CoordinateFrames:
    """The coordinate frames of N results entries.

    Attributes:
        sizes: `(N, 2)` width and height of the detector's input, or 0 if not recorded.
        orientations: `(N,)` EXIF orientation to undo; 1 for none.
        problems: Notes on the images whose orientation is undone or uncertain.
    """

    sizes: np.ndarray
    orientations: np.ndarray
    problems: list[Problem]

    @property
    def annotated_sizes(self) -> np.ndarray:
        """`sizes` with `orientations` undone."""
        return _transpose_pairs(self.sizes, self.orientations)


def read_coordinate_frames(
    entries: list[Record], rows: np.ndarray, images: ImageRecords, path: Path
) -> CoordinateFrames:
    """Compare each entry's frame with its image's recorded size, as `read_image` does.

    Args:
        entries: The content of a results file.
        rows: Each entry's row in `images`, or a negative number.
        images: The annotated images.
        path: The results file, for messages.
    """
    columns = [to_float_array([entry.get(key) for entry in entries]) for key in FRAME_KEYS]
    values = np.nan_to_num(np.stack(columns, axis=1)).clip(0, MAX_SIDE).astype(int)
    has_frame = (rows >= 0) & values[:, :2].all(axis=1)
    sizes = np.where(has_frame[:, None], values[:, :2], 0)
    orientations = np.where(has_frame & np.isin(values[:, 2], range(2, 9)), values[:, 2], 1)
    recorded = images.sizes[np.where(has_frame, rows, 0)]
    is_comparable = has_frame & recorded.all(axis=1)
    fits_upright = is_comparable & (recorded == sizes).all(axis=1)
    fits_stored = is_comparable & (recorded == _transpose_pairs(sizes, orientations)).all(axis=1)
    raise_if_any(
        f"{path}: images that were predicted at another size than they were annotated",
        (
            "{!r} at {}×{}, not {}×{}".format(images.names[rows[i]], *sizes[i], *recorded[i])
            for i in np.flatnonzero(is_comparable & ~fits_upright & ~fits_stored)
        ),
        "Predict on the annotated images, not on resized, cropped or rotated copies.",
    )

    def get_names(selected: np.ndarray) -> list[str]:
        return [repr(images.names[row]) for row in np.unique(rows[selected]).tolist()]

    is_ignored, is_applied = fits_stored & ~fits_upright, fits_upright & ~fits_stored
    is_ambiguous = (orientations != 1) & (fits_stored == fits_upright)
    majority_ignored = len(get_names(is_ignored)) > len(get_names(is_applied))
    should_undo = is_ignored | (is_ambiguous & majority_ignored)
    problems = report_problem(
        "images whose EXIF orientation the annotation tool ignored, so it is undone in detections",
        get_names(should_undo),
    )
    if not (is_ignored | is_applied).any():
        problems += report_problem(
            "images evaluated upright, although no recorded size shows whether the annotation "
            "tool applied their EXIF orientation",
            get_names(is_ambiguous),
        )
    return CoordinateFrames(sizes, np.where(should_undo, orientations, 1), problems)


def undo_orientations(predictions: Predictions, frames: CoordinateFrames) -> Predictions:
    """Return the predictions with their boxes and masks in the annotated pixels."""
    boxes, orientations, masks = predictions.boxes, frames.orientations, list(predictions.masks)
    flips = (X_FLIPPED_ORIENTATIONS, Y_FLIPPED_ORIENTATIONS)
    is_flipped = np.stack([np.isin(orientations, values) for values in flips], axis=1)
    origins = np.where(is_flipped, frames.sizes - boxes[:, :2] - boxes[:, 2:], boxes[:, :2])
    boxes = np.hstack([_transpose_pairs(pairs, orientations) for pairs in (origins, boxes[:, 2:])])
    for index in np.flatnonzero(orientations != 1).tolist():
        if (mask := masks[index]) is not None:
            masks[index] = _undo_mask_orientation(mask, orientations[index])
    return replace(predictions, boxes=boxes, masks=masks)


def _transpose_pairs(pairs: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    return np.where(np.isin(orientations, TRANSPOSED_ORIENTATIONS)[:, None], pairs[:, ::-1], pairs)


def _undo_mask_orientation(mask: RLE, orientation: int) -> RLE:
    height, width = mask["size"]
    patch, left, top = RLEMasks.from_rles([mask], height, width).patch(0)
    if orientation in X_FLIPPED_ORIENTATIONS:
        patch, left = patch[:, ::-1], width - left - patch.shape[1]
    if orientation in Y_FLIPPED_ORIENTATIONS:
        patch, top = patch[::-1], height - top - patch.shape[0]
    if orientation in TRANSPOSED_ORIENTATIONS:
        patch, left, top, height, width = patch.T, top, left, width, height
    return encode_patch(patch, left, top, height, width)
