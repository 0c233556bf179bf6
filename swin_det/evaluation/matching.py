"""Matching predictions to ground truth with hotcoco, in time and memory linear in their number.

hotcoco computes the IoU of every pair in an image. A crowded image is therefore passed to it as
several images, split so that no detection can match an instance in another part. The metrics are
exactly those of the whole image.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import hotcoco
import numpy as np
from hotcoco import mask as rle_ops

from swin_det.data.packed import ABSENT
from swin_det.data.validation import MAX_SIDE
from swin_det.errors import DatasetError
from swin_det.evaluation.inputs import LVIS_MAX_DETS, GroundTruth, Predictions
from swin_det.structures.boxes import compute_intersections, xywh_to_xyxy

MAX_PAIRS_PER_IMAGE = 250_000  # above which an image is split
MAX_OVERLAPPING_PAIRS = 50_000_000  # per image
_PART_SIZE = 128  # instances and detections
_CHUNK_SIZE = 128  # detections


def match_predictions(
    ground_truth: GroundTruth,
    predictions: Predictions,
    metric_type: str,
    max_dets: int,
    iou_thresholds: np.ndarray,
    max_pairs: int = MAX_PAIRS_PER_IMAGE,
) -> tuple[hotcoco.COCOeval, np.ndarray]:
    """Run hotcoco's per-image matching.

    Args:
        ground_truth: The annotations.
        predictions: The detections.
        metric_type: "bbox", "segm" or the class-agnostic "proposal".
        max_dets: Detections kept per image and class; per image for proposals and LVIS.
        iou_thresholds: The IoUs at which to match.
        max_pairs: An image with more pairs of an instance and a detection is split.

    Returns:
        The evaluator, and the image row of each of its image ids.
    """
    use_masks, use_categories = metric_type == "segm", metric_type != "proposal"
    is_lvis = ground_truth.protocol == "lvis" and use_categories
    if use_masks:
        predictions = replace(predictions, scores=predictions.mask_scores)[predictions.has_mask]
    ranks, table = ground_truth.image_ranks, ground_truth.instances
    instance_counts = np.bincount(table["image"], minlength=len(ranks))
    pair_counts = instance_counts * np.bincount(predictions.images, minlength=len(ranks))
    # LVIS's rules depend on the classes in the whole image, and its max_dets bounds the cost.
    can_split = not is_lvis and iou_thresholds.min() > 0
    crowded_rows = np.flatnonzero(pair_counts > max_pairs).tolist() if can_split else []
    if crowded_rows or is_lvis:
        per_class = use_categories and not is_lvis
        scores, keep = _rank_predictions(predictions, ground_truth, max_dets, per_class)
        predictions = replace(predictions, scores=scores)[keep]

    image_rows = np.argsort(ranks)
    instance_image_ids, prediction_image_ids = ranks[table["image"]], ranks[predictions.images]
    for row in crowded_rows:
        in_table, in_predictions = table["image"] == row, predictions.images == row
        instance_parts, prediction_parts = _split_image(
            ground_truth, row, predictions[in_predictions], use_masks, iou_thresholds.min()
        )
        instance_image_ids[in_table] = len(image_rows) + instance_parts
        prediction_image_ids[in_predictions] = len(image_rows) + prediction_parts
        part_count = max(instance_parts.max(), prediction_parts.max()) + 1
        image_rows = np.append(image_rows, np.full(part_count, row))

    coco = _build_coco(ground_truth, image_rows, instance_image_ids, use_masks)
    results = _load_results(coco, predictions, prediction_image_ids, use_masks)
    if is_lvis and max_dets > LVIS_MAX_DETS:  # Any other results object is capped at the default.
        results = hotcoco.LVISResults(coco, list(results.anns.values()), max_dets)
        if use_masks:
            _set_mask_areas(results, predictions)
    evaluator = hotcoco.COCOeval(coco, results, "segm" if use_masks else "bbox", is_lvis)
    evaluator.params.max_dets = [max_dets]
    evaluator.params.iou_thrs = iou_thresholds.tolist()
    evaluator.params.use_cats = use_categories
    evaluator.evaluate()
    return evaluator, image_rows


def apply_max_dets(
    ground_truth: GroundTruth, predictions: Predictions, max_dets: int
) -> Predictions:
    """Return the detections that a class-aware evaluation keeps, in their order."""
    per_class = ground_truth.protocol != "lvis"
    return predictions[_rank_predictions(predictions, ground_truth, max_dets, per_class)[1]]


def _rank_predictions(
    predictions: Predictions, ground_truth: GroundTruth, max_dets: int, per_class: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return distinct scores in COCO's tie-breaking order, and which are within `max_dets`."""
    image_ranks = ground_truth.image_ranks[predictions.images]
    order = np.lexsort((predictions.labels, image_ranks, -predictions.scores))
    scores = np.empty(len(order))
    scores[order] = np.linspace(1, 0.5, len(order))
    groups = predictions.images
    if per_class:
        groups = groups * (predictions.labels.max(initial=0) + 1) + predictions.labels
    order = order[np.argsort(groups[order], kind="stable")]
    keep = np.empty(len(order), bool)
    keep[order] = np.arange(len(order)) - np.searchsorted(groups[order], groups[order]) < max_dets
    return scores, keep


def _split_image(
    ground_truth: GroundTruth, row: int, predictions: Predictions, use_masks: bool, min_iou: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a part number for each of an image's instances, and for each of its detections."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    table = ground_truth.instances[ground_truth.instances["image"] == row]
    instance_boxes, boxes = xywh_to_xyxy(table["box"]), xywh_to_xyxy(predictions.boxes)
    areas = predictions.boxes[:, 2:].prod(axis=1)
    if use_masks:
        masks: list[Any] = predictions.masks
        boxes, areas = xywh_to_xyxy(rle_ops.to_bbox(masks)), rle_ops.area(masks)
        mask_boxes = xywh_to_xyxy(ground_truth.annotations.segmentations.get_boxes(table["mask"]))
        instance_boxes = np.where(table["mask"][:, None] >= 0, mask_boxes, instance_boxes)
        instance_boxes += [-1, -1, 1, 1]  # Rasterization moves an edge by less than a pixel.

    # A match needs an intersection of `min_iou` times the detection's area, also with a crowd.
    edges, edge_count = [np.zeros((2, 0), np.int32)], 0
    for pairs in _iter_overlapping_pairs(instance_boxes, boxes, 0.999 * min_iou * areas):
        edges.append(pairs)
        if (edge_count := edge_count + pairs.shape[1]) > MAX_OVERLAPPING_PAIRS:
            raise DatasetError(
                f"{ground_truth.annotations.images.names[row]!r} has over "
                f"{MAX_OVERLAPPING_PAIRS:,} overlapping pairs of an instance and a detection. "
                "Apply NMS, or lower --max-detections."
            )
    instance_nodes, prediction_nodes = np.concatenate(edges, axis=1)
    node_count = len(table) + len(predictions)
    graph = coo_array(
        (np.ones(edge_count, bool), (instance_nodes, len(table) + prediction_nodes)),
        shape=(node_count, node_count),
    )
    components = connected_components(graph, directed=False)[1]
    parts = (np.cumsum(np.bincount(components)) // _PART_SIZE)[components]
    return parts[: len(table)], parts[len(table) :]


def _iter_overlapping_pairs(
    instance_boxes: np.ndarray, boxes: np.ndarray, min_intersections: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield `(2, K)` instance and detection indices, sweeping the detections from left to right."""
    order = np.argsort(boxes[:, 0])
    for start in range(0, len(order), _CHUNK_SIZE):
        chunk = order[start : start + _CHUNK_SIZE]
        hull = np.concatenate([boxes[chunk, :2].min(axis=0), boxes[chunk, 2:].max(axis=0)])
        nearby = np.flatnonzero(compute_intersections(instance_boxes, hull) > 0)
        intersections = compute_intersections(instance_boxes[nearby, None], boxes[chunk])
        rows, columns = np.nonzero(intersections > min_intersections[chunk])
        yield np.array([nearby[rows], chunk[columns]], np.int32)


def _build_coco(
    ground_truth: GroundTruth, image_rows: np.ndarray, image_ids: np.ndarray, use_masks: bool
) -> hotcoco.COCO:
    table, sizes = ground_truth.instances, ground_truth.sizes[image_rows].tolist()
    images: dict[int, dict[str, Any]] = {
        image_id: {"id": image_id, "width": sizes[image_id][0], "height": sizes[image_id][1]}
        for image_id in np.flatnonzero(np.isin(image_rows, ground_truth.rows)).tolist()
    }
    if lvis := ground_truth.annotations.lvis:
        label_map = ground_truth.annotations.categories.get_label_map(ground_truth.classes)
        for key, pairs in lvis.image_labels.items():
            ids, labels = ground_truth.image_ranks[pairs[:, 0]], label_map[pairs[:, 1]]
            for image_id, label in zip(ids.tolist(), labels.tolist(), strict=True):
                if label >= 0 and image_id in images:
                    images[image_id].setdefault(key, []).append(label)
    return hotcoco.COCO.from_arrays(
        list(images.values()),
        [{"id": label, "name": str(label)} for label in range(len(ground_truth.classes))],
        image_ids,
        table["label"].astype(int),
        np.ascontiguousarray(table["box"]),
        area=ground_truth.areas,
        # In mask AP, the box of an instance with no mask is an ignored region, like a crowd.
        iscrowd=table["crowd"] | (use_masks & (table["mask"] == ABSENT)),
        segmentation=_get_segmentations(ground_truth) if use_masks else None,
    )


def _get_segmentations(ground_truth: GroundTruth) -> list[Any]:
    table, packed = ground_truth.instances, ground_truth.annotations.segmentations
    segmentations = [packed.get(index) for index in table["mask"].tolist()]
    for index in np.flatnonzero(table["mask"] == ABSENT):
        width, height = ground_truth.sizes[table["image"][index]].tolist()
        box = table["box"][index].clip(-MAX_SIDE, MAX_SIDE)
        segmentations[index] = rle_ops.fr_bbox(box.tolist(), height, width)
    return segmentations


def _load_results(
    coco: hotcoco.COCO, predictions: Predictions, image_ids: np.ndarray, use_masks: bool
) -> hotcoco.COCO:
    table = np.column_stack([image_ids, predictions.boxes, predictions.scores, predictions.labels])
    if not use_masks:
        return coco.load_res(table)
    masks: list[Any] = predictions.masks
    results = coco.load_res(table, segmentation=masks)
    _set_mask_areas(results, predictions)
    return results


def _set_mask_areas(results: hotcoco.COCO, predictions: Predictions) -> None:
    """Make a mask small, medium or large by its own area, not by its box's."""
    masks: list[Any] = predictions.masks
    if masks:
        results.update_anns(ids=sorted(results.get_ann_ids()), area=rle_ops.area(masks))
