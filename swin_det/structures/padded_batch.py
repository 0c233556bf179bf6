"""A batch's ground truth and detections as fixed-shape tensors.

N is the batch size, G the instance capacity of an image, and D the detection limit. Sizes are
(width, height).
"""

from typing import NamedTuple

from torch import Tensor

PADDING_SCORE = -1.0


class PaddedTargets(NamedTuple):
    """The image sizes and the ground truth of a batch. The mask fields are None without masks."""

    image_sizes: Tensor  # (N, 2) float32
    padded_sizes: Tensor  # (N, 2) float32: mmdet's `pad_shape`, the extent of the valid anchors
    boxes: Tensor  # (N, G, 4) as x1, y1, x2, y2
    labels: Tensor  # (N, G) int64
    counts: Tensor  # (N,) int64: the instances of each image, which precede the padding
    has_mask: Tensor | None = None  # (N, G) bool
    mask_sizes: Tensor | None = None  # (N, 2) float32
    mask_runs: Tensor | None = None  # (R, 4) int32: every image's `RLEMasks.runs`, then padding
    mask_offsets: Tensor | None = None  # (N * G + 1,) int32: each instance's first run


class PaddedDetections(NamedTuple):
    """Proposals or detections by descending score. Padding rows have `PADDING_SCORE`."""

    boxes: Tensor  # (N, D, 4) as x1, y1, x2, y2 in the network input's pixels
    scores: Tensor  # (N, D)
    labels: Tensor  # (N, D) int64
    masks: Tensor | None = None  # (N, D, h, w) probabilities over each box

    @property
    def is_valid(self) -> Tensor:
        """(N, D) bool: False for padding rows."""
        return self.scores >= 0
