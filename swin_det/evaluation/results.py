"""Reading a COCO results file, and evaluating it against annotations."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from swin_det.data.annotations import (
    PLACEHOLDER_LABEL,
    Annotations,
    SplitSource,
    get_fuzzy_key,
    normalize_class_name,
    normalize_id,
)
from swin_det.data.dataset import COCO_MAX_DETS
from swin_det.data.formats import read_annotations
from swin_det.data.image_files import AMBIGUOUS, UNMATCHED, match_names
from swin_det.data.json_files import (
    Record,
    pause_gc,
    read_json,
    require_records,
    to_float_array,
)
from swin_det.data.packed import ABSENT, PackedSegmentations
from swin_det.data.splits import find_box_format_error, select_image_rows
from swin_det.data.validation import (
    Problem,
    diagnose_box_format,
    raise_if_any,
    raise_on_errors,
    report_problem,
)
from swin_det.errors import ConfigError, DatasetError
from swin_det.evaluation.coco_metrics import Evaluation, evaluate
from swin_det.evaluation.inputs import GroundTruth, Predictions, infer_image_sizes
from swin_det.evaluation.orientation import read_coordinate_frames, undo_orientations
from swin_det.structures.boxes import exceeds_image, flip_negative_sizes, is_valid_xyxy

_MAX_TYPICAL_OUTSIDE_FRACTION = 0.05  # Most detectors clip their boxes to the image.
_MIN_XYXY_EVIDENCE_COUNT = 10


@dataclass(frozen=True, eq=False)
class Results:
    """The content of a results file.

    Attributes:
        predictions: The detections, with the annotations' labels and in their pixels.
        metric_types: "bbox" and "segm", for the fields that the file has.
        image_sizes: The annotations' image sizes, completed from the results where unknown.
        image_rows: The images that have an entry, of any class.
        problems: Entries that are not evaluated, and other notes.
    """

    predictions: Predictions
    metric_types: list[str]
    image_sizes: np.ndarray
    image_rows: np.ndarray
    problems: list[Problem]


def evaluate_results(
    source: SplitSource, path: Path, *, max_dets: int | None = None, skip_bad: bool = False
) -> tuple[Evaluation, list[str]]:
    """Evaluate a results file.

    Args:
        source: The ground truth.
        path: A COCO results file.
        max_dets: COCO's `maxDets`. The default depends on the annotations.
        skip_bad: Omit invalid annotations instead of raising an error.

    Returns:
        The evaluation, and notes for the user.
    """
    if max_dets is not None and not 0 < max_dets < 2**31:
        raise ConfigError(f"--max-detections is {max_dets}, and must be a positive integer.")
    annotations = read_annotations(source)
    rows = select_image_rows(annotations, source)
    table = annotations.select_instances(rows)
    box_errors = find_box_format_error(annotations, table, annotations.images.sizes[table["image"]])
    raise_on_errors([*annotations.problems, *box_errors], skip_bad)
    if not len(table):
        raise DatasetError(f"{annotations.path} has no annotations to evaluate against.")
    results = read_results(path, annotations)
    classes = annotations.categories.names
    ground_truth = GroundTruth(annotations, classes, rows, results.image_sizes[rows])
    metric_types = list(results.metric_types or ("bbox", "segm"))
    if not ground_truth.has_masks:
        metric_types = ["bbox"]
    predictions = results.predictions[np.isin(results.predictions.images, rows)]
    limits = None if max_dets is None else [max_dets]
    evaluation = evaluate(ground_truth, predictions, metric_types, max_dets=limits)
    return evaluation, _collect_notes(evaluation, results, source)


def _collect_notes(evaluation: Evaluation, results: Results, source: SplitSource) -> list[str]:
    annotations, rows = evaluation.ground_truth.annotations, evaluation.ground_truth.rows
    notes = [problem.text for problem in (*annotations.problems, *results.problems)]
    if "segm" in results.metric_types and "segm" not in evaluation.stats:
        notes.append("No annotated object has a mask, so only boxes are evaluated.")
    if annotations.lvis:
        notes.append("The annotations are in LVIS's format, so its federated rules apply.")
    if evaluation.max_dets != COCO_MAX_DETS:
        notes.append(f"Up to {evaluation.max_dets:,} detections per image are evaluated.")
    if 2 * (predicted_count := np.isin(rows, results.image_rows).sum()) < len(rows):
        notes.append(
            f"Only {predicted_count:,} of {len(rows):,} images have detections. Objects in the "
            "others count as false negatives."
        )
        if predicted_count and not source.holdout:
            holdout_rows = select_image_rows(annotations, replace(source, holdout="val"))
            if np.isin(results.image_rows, holdout_rows).all():
                notes[-1] += " To evaluate the validation holdout, pass --holdout."
    return notes


@pause_gc()
def read_results(path: Path, annotations: Annotations) -> Results:
    """Read a results file. `file_name` and `category_name` take precedence over ids."""
    segmentations = PackedSegmentations(str(path))
    entries = _get_entries(read_json(path, segmentations.pack_record), path)
    rows, image_problems = _match_images(entries, annotations, path)
    labels, label_problems = _match_labels(entries, annotations, path)
    boxes = to_float_array([entry.get("bbox") for entry in entries], (4,))
    scores = to_float_array([entry.get("score") for entry in entries])
    masks = np.array([entry.get("segmentation", ABSENT) for entry in entries], int)
    is_present = {"bbox": np.isfinite(boxes).any(), "segm": (masks >= 0).any()}

    keep = (rows >= 0) & (labels >= 0)
    frames = read_coordinate_frames(
        entries, np.where(keep, rows, UNMATCHED), annotations.images, path
    )
    has_frame = frames.sizes.all(axis=1)
    image_sizes = annotations.images.sizes.copy()
    image_sizes[rows[has_frame]] = frames.annotated_sizes[has_frame]
    segmentations.fill_image_sizes(masks[keep], rows[keep], image_sizes)
    entry_sizes, uses_image_size = frames.sizes.copy(), keep & ~has_frame
    entry_sizes[uses_image_size] = image_sizes[rows[uses_image_size]]

    # An empty box is a valid detection, but an all-zero box beside a mask is a placeholder.
    mask_boxes = segmentations.get_boxes(masks)
    has_box = np.isfinite(boxes).all(axis=1) & (boxes.any(axis=1) | (masks < 0))
    boxes = np.where(has_box[:, None], flip_negative_sizes(boxes), mask_boxes)
    _check_entries(segmentations, masks, boxes, scores, entry_sizes, path)
    # Only this package writes frames, and its boxes are in the right format.
    is_external = uses_image_size & has_box
    table = annotations.instances
    box_problems = _check_boxes(boxes[is_external], entry_sizes[is_external], table["box"], path)

    image_sizes = infer_image_sizes(
        image_sizes,
        np.concatenate([table["image"], rows[keep]]),
        np.concatenate([table["box"], mask_boxes[keep]]),
    )
    entry_sizes[uses_image_size] = image_sizes[rows[uses_image_size]]
    kept_masks = np.where(keep, masks, ABSENT).tolist()
    rles = [
        segmentations.get_rle(index, height, width)
        for index, (width, height) in zip(kept_masks, entry_sizes.tolist(), strict=True)
    ]
    return Results(
        undo_orientations(Predictions(rows, labels, boxes, scores, scores, rles), frames)[keep],
        [metric_type for metric_type, present in is_present.items() if present],
        image_sizes,
        np.unique(rows[rows >= 0]),
        image_problems + label_problems + frames.problems + box_problems,
    )


def _get_entries(content: Any, path: Path) -> list[Record]:
    if isinstance(content, dict) and isinstance(content.get("annotations"), list):
        content = content["annotations"]
        if not any(isinstance(entry, dict) and "score" in entry for entry in content):
            raise DatasetError(
                f"{path} is an annotation file: it has no scores. Pass the detector's results here."
            )
    if content is None:
        raise DatasetError(f"{path} contains null. A results file is a list of detections.")
    return require_records(content, f"the results in {path}")


def _check_entries(
    segmentations: PackedSegmentations,
    masks: np.ndarray,
    boxes: np.ndarray,
    scores: np.ndarray,
    sizes: np.ndarray,
    path: Path,
) -> None:
    rle_sizes = segmentations.get_rle_sizes(masks)
    raise_if_any(
        f"{path}: entries whose mask is not of their image's size",
        (
            "number {} is {}×{}, not {}×{}".format(index + 1, *rle_sizes[index], *sizes[index])
            for index in np.flatnonzero(segmentations.has_wrong_size(masks, sizes))
        ),
        "The detector ran on resized copies, or handled EXIF orientation differently from the "
        "annotation tool. Predict on the annotated images; `swin-det predict` records orientation.",
    )
    is_mask_invalid = segmentations.is_invalid(masks, segmentations.get_boxes(masks), sizes)
    for summary, is_invalid in {
        'with no numeric "score"': np.isnan(scores),
        "whose mask is corrupt": is_mask_invalid,
        'with no "bbox" of four numbers and no "segmentation"': np.isnan(boxes).any(axis=1),
    }.items():
        subjects = [f"number {index + 1}" for index in np.flatnonzero(is_invalid)]
        raise_if_any(f"{path}: entries {summary}", subjects, "Correct or remove them.")


def _check_boxes(
    boxes: np.ndarray, sizes: np.ndarray, annotated_boxes: np.ndarray, path: Path
) -> list[Problem]:
    """Refuse boxes in another format, which would score near 0. Report those outside images."""
    if not len(boxes) or not len(annotated_boxes):
        return []
    diagnosis = diagnose_box_format(boxes, sizes)
    has_xyxy_evidence = len(boxes) >= _MIN_XYXY_EVIDENCE_COUNT and is_valid_xyxy(boxes).all()
    if not diagnosis and has_xyxy_evidence and is_valid_xyxy(annotated_boxes).mean() < 0.5:
        diagnosis = "look like x1, y1, x2, y2"
    box_format = "x, y, width, height in the annotated image's pixels"
    if diagnosis:
        raise DatasetError(f"{path}: most boxes {diagnosis}. Convert them to {box_format}.")
    outside_count = int((exceeds_image(boxes, sizes) & sizes.all(axis=1)).sum())
    if outside_count <= _MAX_TYPICAL_OUTSIDE_FRACTION * len(boxes):
        return []
    summary = (
        f"{path}: {outside_count:,} of {len(boxes):,} boxes extend far outside their image, as if "
        f"it had been resized or rotated. They are evaluated as {box_format}."
    )
    return [Problem(summary)]


def _match_images(
    entries: list[Record], annotations: Annotations, path: Path
) -> tuple[np.ndarray, list[Problem]]:
    names = [str(entry.get("file_name") or "") for entry in entries]
    rows_by_id, rows_by_name = annotations.images.get_rows_by_id(), {}
    if any(names):
        targets = list(annotations.images.names)
        rows_by_name = match_names(filter(None, names), targets, allow_renamed_directories=True)
    rows = [
        rows_by_name[name]
        if name
        else rows_by_id.get(normalize_id(entry.get("image_id")), UNMATCHED)
        for name, entry in zip(names, entries, strict=True)
    ]
    raise_if_any(
        f"{path}: file names that match several images, or share one",
        [repr(name) for name, row in rows_by_name.items() if row == AMBIGUOUS],
        "Write them as the annotations do.",
    )
    unknown_names = [repr(name) for name, row in rows_by_name.items() if row == UNMATCHED]
    errors = [
        f"image_id {entry.get('image_id')!r}"
        for entry, name, row in zip(entries, names, rows, strict=True)
        if row < 0 and not name
    ]
    if max(rows, default=0) < 0:
        errors += unknown_names
    summary = f"{path}: images that {annotations.path} does not list"
    raise_if_any(summary, errors, "Pass the annotations of the same images.")
    return np.array(rows, int), report_problem(f"{summary}, not evaluated", unknown_names)


def _match_labels(
    entries: list[Record], annotations: Annotations, path: Path
) -> tuple[np.ndarray, list[Problem]]:
    categories = annotations.categories
    labels_by_name = {name: label for label, name in enumerate(categories.names)}
    names_by_fuzzy_key = {get_fuzzy_key(name): name for name in categories.names}
    labels, unknown_ids = [], []
    unknown_names: dict[str, None] = {}
    for entry in entries:
        name, category_id = entry.get("category_name"), entry.get("category_id")
        if name is not None:
            if (label := labels_by_name.get(normalize_class_name(name))) is None:
                similar = names_by_fuzzy_key.get(get_fuzzy_key(normalize_class_name(name)))
                unknown_names[repr(name) + (f" (it has {similar!r})" if similar else "")] = None
        elif (label := categories.labels_by_id.get(normalize_id(category_id))) is None:
            unknown_ids.append(f"category_id {category_id!r}")
        elif label == PLACEHOLDER_LABEL:
            unknown_names[f"category_id {category_id!r} (a placeholder)"] = None
        labels.append(UNMATCHED if label is None else label)
    summary = f"{path}: categories that {annotations.path} does not list"
    raise_if_any(summary, unknown_ids, "Use that file's category ids, not a model's label indices.")
    if max(labels, default=0) < 0:
        classes = Problem("its classes", [repr(name) for name in categories.names])
        raise_if_any(summary, unknown_names, f"Nothing is left to evaluate. Use {classes.text}.")
    return np.array(labels, int), report_problem(f"{summary}, not evaluated", unknown_names)
