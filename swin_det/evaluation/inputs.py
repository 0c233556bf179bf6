"""The ground truth and the predictions of many images, as arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from swin_det.data.annotations import Annotations, contains_masks, normalize_id
from swin_det.data.dataset import compute_max_dets
from swin_det.data.validation import MAX_SIDE
from swin_det.structures.boxes import xywh_to_xyxy, xyxy_to_xywh
from swin_det.structures.instances import Instances
from swin_det.structures.masks import RLE

LVIS_MAX_DETS = 300


class GroundTruth:
    """The annotations of the evaluated images.

    Args:
        annotations: The source's content.
        classes: Class names, which labels index. Instances of other classes are omitted.
        rows: `(N,)` rows of `annotations.images` to evaluate.
        sizes: `(N, 2)` width and height of those images, to override the recorded sizes.
    """

    def __init__(
        self,
        annotations: Annotations,
        classes: Sequence[str],
        rows: np.ndarray,
        sizes: np.ndarray | None = None,
    ) -> None:
        self.annotations, self.classes, self.rows = annotations, tuple(classes), rows
        self.instances = annotations.relabel_instances(annotations.select_instances(rows), classes)
        self.sizes = annotations.images.sizes.copy()
        if sizes is not None:
            self.sizes[rows] = sizes
        self.sizes = infer_image_sizes(self.sizes, self.instances["image"], self.instances["box"])

    @property
    def has_masks(self) -> bool:
        return contains_masks(self.instances)

    @property
    def protocol(self) -> str:
        """The evaluation rules that the annotations require: "coco" or "lvis"."""
        return "lvis" if self.annotations.lvis else "coco"

    @property
    def default_max_dets(self) -> int:
        """LVIS's limit, or else COCO's, raised where it would cap recall."""
        if self.annotations.lvis:
            return LVIS_MAX_DETS
        return compute_max_dets(int(np.bincount(self.instances["image"]).max(initial=0)))

    @property
    def class_counts(self) -> np.ndarray:
        """The number of non-crowd instances of each class."""
        labels = self.instances["label"][~self.instances["crowd"]]
        return np.bincount(labels, minlength=len(self.classes))

    @cached_property
    def image_ranks(self) -> np.ndarray:
        """The rank of each image row by id. COCO's evaluation breaks score ties in this order."""
        ids = [normalize_id(value) for value in self.annotations.images.ids.tolist()]
        order = sorted(range(len(ids)), key=lambda row: (isinstance(ids[row], str), ids[row]))
        return np.argsort(order)

    @cached_property
    def areas(self) -> np.ndarray:
        """Each instance's annotated area, or else that of its mask, or else that of its box."""
        return self.annotations.compute_areas(self.instances, self.sizes[self.instances["image"]])

    def get_instances(self, row: int) -> Instances:
        """Return the instances of one image."""
        table = self.instances[self.instances["image"] == row]
        return self.annotations.to_instances(table, *self.sizes[row].tolist())


@dataclass(frozen=True, eq=False)
class Predictions:
    """A detector's N detections in many images.

    Attributes:
        images: `(N,)` rows of the annotations' images.
        labels: `(N,)` class indices.
        boxes: `(N, 4)` as `x, y, width, height`.
        scores: `(N,)` box scores.
        mask_scores: `(N,)` mask scores.
        masks: N compressed RLEs, or None where there is no mask.
    """

    images: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    mask_scores: np.ndarray
    masks: list[RLE | None]

    @classmethod
    def from_instances(cls, instances_by_row: Mapping[int, Instances]) -> "Predictions":
        """Concatenate the instances of each image row."""
        parts = list(instances_by_row.values())
        scores = [np.ones(len(part)) if part.scores is None else part.scores for part in parts]
        mask_scores = [
            box_scores if part.mask_scores is None else part.mask_scores
            for part, box_scores in zip(parts, scores, strict=True)
        ]
        return cls(
            np.repeat(np.array(list(instances_by_row), int), [len(part) for part in parts]),
            np.concatenate([np.zeros(0, int), *(part.labels for part in parts)]).astype(int),
            xyxy_to_xywh(np.concatenate([np.zeros((0, 4)), *(part.boxes for part in parts)])),
            np.concatenate([np.zeros(0), *scores]),
            np.concatenate([np.zeros(0), *mask_scores]),
            [mask for part in parts for mask in part.masks or [None] * len(part)],
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, keep: np.ndarray) -> "Predictions":
        """Select detections with a boolean array."""
        if keep.all():
            return self
        columns = (self.images, self.labels, self.boxes, self.scores, self.mask_scores)
        images, labels, boxes, scores, mask_scores = (column[keep] for column in columns)
        masks = [self.masks[index] for index in np.flatnonzero(keep).tolist()]
        return Predictions(images, labels, boxes, scores, mask_scores, masks)

    @property
    def has_mask(self) -> np.ndarray:
        """`(N,)` boolean."""
        return np.array([mask is not None for mask in self.masks], bool)

    def get_instances(self, row: int) -> Instances:
        """Return the detections in one image."""
        selected = self[self.images == row]
        boxes = xywh_to_xyxy(selected.boxes)
        return Instances(boxes, selected.labels, selected.scores, selected.masks)


def infer_image_sizes(sizes: np.ndarray, image_rows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Replace each unknown (zero) size with the smallest that contains the image's boxes.

    A polygon rasterizes to the same pixels in any image that contains it.
    """
    sizes = sizes.copy()
    is_unknown = ~sizes[image_rows].all(axis=1) & np.isfinite(boxes).all(axis=1)
    corners = np.ceil(xywh_to_xyxy(boxes[is_unknown])[:, 2:]).clip(1, MAX_SIDE).astype(int)
    np.maximum.at(sizes, image_rows[is_unknown], corners)
    return sizes
