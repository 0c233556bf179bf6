"""The first two steps of a pipeline: loading an image and loading its annotations."""

import os
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets.transforms import LoadAnnotations
from mmdet.registry import TRANSFORMS

from swin_det.data.images import read_pixels
from swin_det.data.pixels import PixelFormat
from swin_det.errors import DatasetError
from swin_det.openmmlab.datasets.masks import CompactMasks
from swin_det.structures.masks import RLEMasks, encode_segmentation


@TRANSFORMS.register_module()
class SwinLoadImage(LoadImageFromFile):
    """`LoadImageFromFile`, with BGR pixels in the orientation that was annotated.

    The dataset's `pixel_format` maps other depths and band counts to float32 on the 0-255 scale.
    Only three channels are reversed to BGR.
    A `color_type` other than "color", and remote storage, are delegated to `LoadImageFromFile`.
    """

    def transform(self, results: dict[str, Any]) -> dict[str, Any] | None:
        if self.color_type != "color" or self.backend_args or self.file_client_args:
            return super().transform(results)
        size = (results["width"], results["height"]) if "width" in results else None
        try:
            path, pixel_format = results["img_path"], results.get("pixel_format", PixelFormat())
            image = pixel_format.convert(read_pixels(path, size)[0], os.fspath(path))
        except DatasetError as error:
            if self.ignore_empty:
                return None
            raise DatasetError(f"{error} Fix it, or omit it with --skip-bad.") from None
        if image.shape[2] == 3:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
        results["img"] = image.astype(np.float32, copy=False) if self.to_float32 else image
        results["img_shape"] = results["ori_shape"] = image.shape[:2]
        return results


@TRANSFORMS.register_module()
class SwinLoadAnnotations(LoadAnnotations):
    """`LoadAnnotations`, with masks as `CompactMasks`. An instance's mask is optional."""

    def _load_masks(self, results: dict[str, Any]) -> None:
        instances = results.get("instances", [])
        if not self.poly2mask:
            if any(
                not item["ignore_flag"] and type(item.get("mask")) is not list for item in instances
            ):
                raise DatasetError(
                    f"{results['img_path']} has instances with no polygon. Set poly2mask=True."
                )
            for instance in instances:
                instance.setdefault("mask", [])
            super()._load_masks(results)
            return
        height, width = results["ori_shape"]
        annotated = [bool(instance.get("mask")) for instance in instances]
        rles = [
            encode_segmentation(instance["mask"], height, width) if has_mask else {"counts": []}
            for instance, has_mask in zip(instances, annotated, strict=True)
        ]
        runs = RLEMasks.from_rles(rles, height, width)
        results["gt_masks"] = CompactMasks.from_runs(runs, annotated)
        results["gt_ignore_flags"] = np.array([item["ignore_flag"] for item in instances], bool)
