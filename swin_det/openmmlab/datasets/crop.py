"""Cropping a large training image around its objects."""

from typing import Any

import numpy as np
from mmdet.datasets.transforms import RandomCrop
from mmdet.registry import TRANSFORMS


@TRANSFORMS.register_module()
class SwinObjectCrop(RandomCrop):
    """A square `RandomCrop` that usually contains an object, however sparse the image is.

    Args:
        size: The crop's side, in pixels.
        object_probability: The probability of placing the crop over a random object's center,
            instead of anywhere.
    """

    def __init__(self, size: int, object_probability: float = 0.75) -> None:
        super().__init__((size, size), allow_negative_crop=True)
        self.size, self.object_probability = size, object_probability
        self._center: np.ndarray | None = None

    def transform(self, results: dict[str, Any]) -> dict[str, Any] | None:
        centers = results["gt_bboxes"].centers.numpy()
        is_guided = len(centers) and np.random.random() < self.object_probability
        self._center = centers[np.random.randint(len(centers)), ::-1] if is_guided else None
        return super().transform(results)

    def _rand_offset(self, margin: tuple[int, int]) -> tuple[int, int]:
        if self._center is None:
            return super()._rand_offset(margin)
        top, left = (self._center - np.random.random(2) * self.size).clip(0, margin)
        return int(top), int(left)
