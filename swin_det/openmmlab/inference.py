"""Convert between pixel arrays and the inputs and outputs of an MMDetection model."""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import Compose, LoadImageFromFile, Resize
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs
from mmdet.datasets.transforms import Resize as DetResize
from mmdet.registry import TRANSFORMS

from swin_det.data import PixelFormat
from swin_det.errors import ConfigError, DatasetError
from swin_det.openmmlab.config.stored import find_test_dataset
from swin_det.openmmlab.config.tree import ConfigNode
from swin_det.openmmlab.restore import use_mmdet_scope

Batch = dict[str, list[Any]]


class InferencePipeline:
    """A config's test pipeline for an image in memory, without annotations. It is thread-safe.

    Attributes:
        pixel_format: The pixels that the model takes.
        transforms: The transforms between loading the image and packing it.
    """

    def __init__(self, config: ConfigNode) -> None:
        with use_mmdet_scope():
            load_config, *transform_configs = find_test_dataset(config)["pipeline"]
            if not _is_transform(load_config, LoadImageFromFile):
                raise ConfigError(
                    f"The test pipeline must start by loading an image, not with {load_config}."
                )
            kept = [node for node in transform_configs if not _is_transform(node, LoadAnnotations)]
            *self.transforms, self._pack = Compose(kept).transforms
        self._to_float32 = load_config.get("to_float32", False)
        self.pixel_format = PixelFormat.from_config(config.get("pixel_format"))
        self._only_resizes = (
            type(self._pack) is PackDetInputs
            and all(type(transform) in (Resize, DetResize) for transform in self.transforms)
            and not self._to_float32
            and self.pixel_format.is_rgb8
        )

    def __call__(self, pixels: np.ndarray, name: str = "The image") -> Batch:
        """Return `model.test_step`'s input for `(H, W, bands)` pixels. `name` is for errors."""
        return self.prepare(self.convert(pixels, name))

    def convert(self, pixels: np.ndarray, name: str = "The image") -> np.ndarray:
        """Check the pixels, and map them to the model's channels and value range."""
        image = self.pixel_format.convert(pixels, name)
        self.pixel_format.require_within_range(image, name)
        return image

    def prepare(self, image: np.ndarray) -> Batch:
        """Resize and pack the result of `convert`, or a tile of it."""
        if self._only_resizes:
            # Resizing ignores the channel order, so one copy gives both BGR and (3, H, W).
            results = self._apply_transforms(image)
            inputs = _convert_to_bgr_planes(results.pop("img"))
            packed = self._pack(results) | {"inputs": inputs}
        else:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if image.shape[2] == 3 else image
            image = image.astype(np.float32) if self._to_float32 else image
            packed = self._pack(self._apply_transforms(image))
        return {key: [value] for key, value in packed.items()}

    def get_square_side(self) -> int | None:
        """Return the side that a square image is resized to, or None without such a `Resize`."""
        scales = (t.scale for t in self.transforms if isinstance(t, Resize) and t.scale)
        return next(map(min, scales), None)

    def get_bilinear_resize(self) -> Any:
        """Return the only transform if it is OpenCV's bilinear `Resize` to a scale, else None."""
        if len(self.transforms) != 1 or not isinstance(resize := self.transforms[0], Resize):
            return None
        is_bilinear = (resize.backend, resize.interpolation) == ("cv2", "bilinear")
        return resize if resize.scale and is_bilinear else None

    def _apply_transforms(self, image: np.ndarray) -> dict[str, Any]:
        shape = image.shape[:2]
        results = dict(img=image, img_id=0, img_path=None, img_shape=shape, ori_shape=shape)
        try:
            for transform in self.transforms:
                results = transform(results)
        except cv2.error:
            raise DatasetError(
                f"An image of {shape[1]}×{shape[0]} is too thin to resize: its short side would "
                "have 0 pixels. Set --tile-size."
            ) from None
        return results


def _is_transform(config: Mapping[str, Any], base_class: type) -> bool:
    transform_type = config["type"]
    if isinstance(transform_type, str):
        transform_type = TRANSFORMS.get(transform_type)
    return isinstance(transform_type, type) and issubclass(transform_type, base_class)


def _convert_to_bgr_planes(rgb: np.ndarray) -> torch.Tensor:
    planes = np.empty((3, *rgb.shape[:2]), np.uint8)
    cv2.split(rgb, list(planes[::-1]))
    return torch.from_numpy(planes)
