"""The variants of NMS in `mmcv._ext` that torchvision lacks. Like mmcv's, they run on the CPU."""

import numpy as np
import torch
from torch import Tensor

_NAIVE, _LINEAR, _GAUSSIAN = range(3)


def softnms(
    boxes: Tensor,
    scores: Tensor,
    detections: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """Select the highest score repeatedly, and decay the scores of the boxes that overlap it.

    Returns:
        The indices of the K kept boxes, in order of selection. The first K rows of the `(N, 5)`
        tensor `detections` receive those boxes and their decayed scores.
    """
    corners, candidate_scores = _to_corners(boxes, offset), scores.detach().float().numpy()
    candidates = np.arange(len(boxes))
    kept_indices, kept_scores = [], []
    while len(candidates):
        best = candidate_scores.argmax()
        kept_indices.append(int(candidates[best]))
        kept_scores.append(float(candidate_scores[best]))
        ious = _compute_ious(corners[:, best], corners)
        if method == _GAUSSIAN:
            weights = np.exp(-ious * ious / sigma)
        else:
            weights = np.where(ious >= iou_threshold, 1 - ious if method == _LINEAR else 0, 1)
        candidate_scores = candidate_scores * weights.astype(np.float32)
        keep = candidate_scores >= min_score
        keep[best] = False
        candidates, candidate_scores = candidates[keep], candidate_scores[keep]
        corners = corners.compress(keep, axis=1)
    indices = torch.tensor(kept_indices, dtype=torch.int64, device="cpu")
    detections[: len(indices), :4] = boxes[indices]
    detections[: len(indices), 4] = detections.new_tensor(kept_scores)
    return indices


def nms_match(detections: Tensor, iou_threshold: float) -> list[list[int]]:
    """Group `(N, 5)` scored boxes: each index that NMS keeps, then those that it suppresses."""
    corners = _to_corners(detections[:, :4], offset=0)
    candidates = detections[:, 4].argsort(descending=True).numpy()
    groups = []
    while len(candidates):
        in_group = _compute_ious(corners[:, candidates[0]], corners[:, candidates]) >= iou_threshold
        in_group[0] = True
        groups.append(candidates[in_group].tolist())
        candidates = candidates[~in_group]
    return groups


def _to_corners(boxes: Tensor, offset: int) -> np.ndarray:
    """Return `(4, N)` coordinates, with `offset` added to each width and height."""
    corners = boxes.detach().float().numpy().T.copy()
    corners[2:] += offset
    return corners


def _compute_ious(box: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return the IoU of one box with each of `(4, N)` boxes. Two empty boxes have an IoU of 0."""
    sizes = np.minimum(corners[2:], box[2:, None]) - np.maximum(corners[:2], box[:2, None])
    intersections = np.maximum(sizes, 0).prod(0)
    unions = (corners[2:] - corners[:2]).prod(0) + (box[2:] - box[:2]).prod() - intersections
    return np.divide(intersections, unions, out=np.zeros_like(unions), where=unions > 0)
