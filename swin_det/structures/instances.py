"""The ground-truth or predicted instances of one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from swin_det.structures.boxes import xyxy_to_xywh
from swin_det.structures.masks import RLE, to_json_rle


@dataclass(frozen=True, eq=False)
class Instances:
    """The N instances of one image.

    Attributes:
        boxes: `(N, 4)` as `x1, y1, x2, y2` in pixels.
        labels: `(N,)` indices into a list of class names.
        scores: `(N,)`, or None for ground truth.
        masks: N compressed RLEs, with None for an instance that has only a box.
        crowd: `(N,)` COCO `iscrowd` flags.
        mask_scores: `(N,)`, from detectors that score masks separately from boxes.
    """

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray | None = None
    masks: Sequence[RLE | None] | None = None
    crowd: np.ndarray | None = None
    mask_scores: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> "Instances":
        """Select instances with an integer, a slice, an index array or a boolean array."""
        rows = np.atleast_1d(np.arange(len(self))[index])
        fields = {name: _take_rows(values, rows) for name, values in vars(self).items()}
        return Instances(**fields)

    @classmethod
    def cat(cls, parts: Sequence["Instances"]) -> "Instances":
        """Concatenate one or more parts that have the same fields."""
        fields: dict[str, Any] = {}
        for name, first in vars(parts[0]).items():
            columns = [getattr(part, name) for part in parts]
            if isinstance(first, np.ndarray):
                fields[name] = np.concatenate(columns)
            elif first is not None:
                fields[name] = [value for column in columns for value in column]
        return cls(**fields)

    def to_coco(self, category_ids: Sequence[int | str], **fields: Any) -> list[dict[str, Any]]:
        """Return the entries of a COCO results file.

        Args:
            category_ids: The category id of each label.
            **fields: Added to every entry, such as `image_id`.
        """
        scores = np.ones(len(self)) if self.scores is None else self.scores
        columns = (self.labels.tolist(), xyxy_to_xywh(self.boxes).tolist(), scores.tolist())
        entries = [
            {**fields, "category_id": category_ids[label], "bbox": box, "score": score}
            for label, box, score in zip(*columns, strict=True)
        ]
        for entry, mask in zip(entries, self.masks or (), strict=False):
            if mask is not None:
                entry["segmentation"] = to_json_rle(mask)
        return entries


def _take_rows(values: Any, rows: np.ndarray) -> Any:
    if isinstance(values, np.ndarray):
        return values[rows]
    return None if values is None else [values[row] for row in rows.tolist()]
