"""Ground-truth masks with the interface of `BitmapMasks`, stored run-length encoded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mmcv
import numpy as np
import torch
from mmdet.structures.bbox import HorizontalBoxes, get_box_type
from mmdet.structures.mask import BitmapMasks
from numpy.typing import ArrayLike
from torch import Tensor

from swin_det.ops.mask_pasting import cut_masks
from swin_det.structures.mask_tensor import to_rle_masks
from swin_det.structures.masks import RLEMasks


class CompactMasks(BitmapMasks):
    """`BitmapMasks` that stay encoded through indexing, resizing, flipping, cropping and padding.

    Any other transform reads `masks`, which decodes the pixels. They replace the encoding, because
    some transforms write to them.

    Args:
        masks: `RLEMasks`, or N arrays of shape `(height, width)`.
        height: The image height.
        width: The image width.
        annotated: `(N,)`, False for an instance that has a box but no segmentation.
    """

    def __init__(
        self, masks: Any, height: int, width: int, annotated: ArrayLike | None = None
    ) -> None:
        self.height, self.width = height, width
        self._data: Any = (
            masks if isinstance(masks, RLEMasks) else RLEMasks.from_dense(masks, height, width)
        )
        self.annotated = (
            np.ones(len(self), bool) if annotated is None else np.array(annotated, bool, ndmin=1)
        )

    @classmethod
    def from_runs(cls, runs: RLEMasks, annotated: ArrayLike | None = None) -> CompactMasks:
        return cls(runs, runs.height, runs.width, annotated)

    def to_runs(self) -> RLEMasks:
        return to_rle_masks(self._data)

    @property
    def masks(self) -> np.ndarray:
        if isinstance(self._data, RLEMasks):
            self._data = self._data.to_dense().view(np.uint8)
        return self._data

    @masks.setter
    def masks(self, pixels: np.ndarray) -> None:
        self._data = pixels

    @property
    def areas(self) -> np.ndarray:
        return self.to_runs().areas

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        return f"CompactMasks(num_masks={len(self)}, height={self.height}, width={self.width})"

    def __getitem__(self, index: Any) -> CompactMasks:
        return self.from_runs(self.to_runs()[index], self.annotated[index])

    @classmethod
    def cat(cls, masks: Sequence[BitmapMasks]) -> CompactMasks:
        runs = RLEMasks.cat([to_rle_masks(part) for part in masks])
        return cls.from_runs(runs, np.concatenate([get_annotated_flags(part) for part in masks]))

    def rescale(self, scale: Any, interpolation: str = "nearest") -> BitmapMasks:
        width, height = mmcv.rescale_size((self.width, self.height), scale)
        return self.resize((height, width), interpolation)

    def resize(self, out_shape: tuple[int, int], interpolation: str = "nearest") -> BitmapMasks:
        if interpolation != "nearest":
            return self._wrap_result(super().resize(out_shape, interpolation))
        return self._resample(
            _get_nearest_indices(self.height, out_shape[0]),
            _get_nearest_indices(self.width, out_shape[1]),
        )

    def flip(self, flip_direction: str = "horizontal") -> BitmapMasks:
        if flip_direction == "horizontal":
            return self._resample(np.arange(self.height), np.arange(self.width)[::-1])
        if flip_direction == "vertical":
            return self.from_runs(self.to_runs().flip_vertical(), self.annotated)
        if flip_direction == "diagonal":
            return self.flip("horizontal").flip("vertical")
        return super().flip(flip_direction)

    def pad(self, out_shape: tuple[int, int], pad_val: int = 0) -> BitmapMasks:
        if pad_val:
            return self._wrap_result(super().pad(out_shape, pad_val))
        return self.expand(*out_shape, top=0, left=0)

    def expand(self, expanded_h: int, expanded_w: int, top: int, left: int) -> BitmapMasks:
        return self._resample(np.arange(expanded_h) - top, np.arange(expanded_w) - left)

    def crop(self, bbox: np.ndarray) -> BitmapMasks:
        left, top, right, bottom = np.clip(bbox, 0, [self.width, self.height] * 2)
        return self._resample(
            np.arange(top, max(bottom, top + 1)), np.arange(left, max(right, left + 1))
        )

    def crop_and_resize(
        self,
        bboxes: np.ndarray | Tensor,
        out_shape: tuple[int, int],
        inds: np.ndarray | Tensor,
        device: torch.device | str = "cpu",
        interpolation: str = "bilinear",
        binarize: bool = True,
    ) -> BitmapMasks:
        if not len(self):
            return BitmapMasks([], *out_shape)
        boxes, mask_indices = (
            torch.as_tensor(bboxes, device=device),
            torch.as_tensor(inds).cpu().numpy(),
        )
        crops = cut_masks(self.to_runs(), boxes, mask_indices, out_shape)
        return BitmapMasks((crops >= 0.5 if binarize else crops).cpu().numpy(), *out_shape)

    def get_bboxes(self, dst_type: Any = "hbox") -> Any:
        if get_box_type(dst_type)[1] is not HorizontalBoxes:
            return super().get_bboxes(dst_type)
        return HorizontalBoxes(self.to_runs().boxes.astype(np.float32))

    def translate(self, *args: Any, **kwargs: Any) -> BitmapMasks:
        return self._wrap_result(super().translate(*args, **kwargs))

    def shear(self, *args: Any, **kwargs: Any) -> BitmapMasks:
        return self._wrap_result(super().shear(*args, **kwargs))

    def rotate(self, *args: Any, **kwargs: Any) -> BitmapMasks:
        return self._wrap_result(super().rotate(*args, **kwargs))

    def _wrap_result(self, transformed: BitmapMasks) -> CompactMasks:
        return self.from_runs(to_rle_masks(transformed), self.annotated)

    def _resample(self, rows: np.ndarray, columns: np.ndarray) -> CompactMasks:
        return self.from_runs(self.to_runs().resample(rows, columns), self.annotated)


def to_compact_masks(masks: Any) -> Any:
    """Convert binary `BitmapMasks` to `CompactMasks`. Return any other value unchanged."""
    if (
        type(masks) is BitmapMasks
        and masks.masks.dtype.kind in "bu"
        and masks.masks.max(initial=0) <= 1
    ):
        return CompactMasks.from_runs(to_rle_masks(masks))
    return masks


def get_annotated_flags(masks: Any) -> np.ndarray:
    """Return which instances have a segmentation: all, for MMDetection's own mask classes."""
    return masks.annotated if isinstance(masks, CompactMasks) else np.ones(len(masks), bool)


def _get_nearest_indices(size: int, new_size: int) -> np.ndarray:
    """Return the source index of each resized pixel, with `mmcv.imresize`'s own rounding."""
    positions = np.arange(size, dtype=np.float32)[None]
    return mmcv.imresize(positions, (new_size, 1), interpolation="nearest")[0].astype(np.int64)
