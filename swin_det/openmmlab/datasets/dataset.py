"""A replacement for MMDetection's `CocoDataset` that reads through `swin_det.data`."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS
from mmengine.dataset import force_full_init

from swin_det.data import PixelFormat, SplitSource, generate_shapes, open_split
from swin_det.data.annotations import SPLIT_VERSION
from swin_det.data.validation import raise_on_errors, report_problem
from swin_det.errors import ConfigError, DatasetError
from swin_det.structures.boxes import xywh_to_xyxy

logger = logging.getLogger(__name__)

_RANGE_SAMPLE_IMAGES = 16


def get_dataset_options(source: SplitSource) -> dict[str, Any]:
    """Return the config keys with which `SwinCocoDataset` reads `source`."""
    return dict(
        ann_file=str(source.annotations),
        data_prefix=dict(img=str(source.images)),
        holdout=source.holdout,
        ann_format=source.format,
        subset=source.subset,
        split_version=source.split_version,
        exclude_images=list(source.exclude_images),
    )


def get_split_source(config: Mapping[str, Any]) -> SplitSource:
    """Return the source that a dataset's config specifies; the inverse of `get_dataset_options`."""
    root = Path(config.get("data_root") or "")
    return SplitSource(
        root / config["ann_file"],
        root / (config.get("data_prefix") or {}).get("img", ""),
        config.get("holdout"),
        config.get("ann_format", "coco"),
        config.get("subset"),
        config.get("split_version", SPLIT_VERSION),
        tuple(config.get("exclude_images", ())),
    )


def get_metric_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config keys with which `SwinCocoMetric` reads a dataset's annotations."""
    options = get_dataset_options(get_split_source(config))
    return {key: options[key] for key in ("ann_file", "ann_format", "subset", "data_prefix")}


@DATASETS.register_module()
class SwinCocoDataset(BaseDetDataset):
    """Takes `CocoDataset`'s arguments, and builds each sample on demand from shared arrays.

    The classes are those of the annotations, or those of `metainfo`, matched to them by name.

    Args:
        holdout: "train" or "val" selects one side of annotations that serve both splits.
        skip_bad: Omit unusable images and annotations instead of raising an error.
        ann_format: The format of `ann_file`.
        subset: The split's name inside `ann_file`, for formats that list several.
        split_version: 1 reproduces the holdout and pixels of work dirs that record no version.
        exclude_images: Names of images to omit.
        pixel_format: The fields of a `PixelFormat`, for `SwinLoadImage`. The default is 8-bit RGB.
    """

    _fully_initialized: bool

    def __init__(
        self,
        *args: Any,
        holdout: str | None = None,
        skip_bad: bool = False,
        ann_format: str = "coco",
        subset: str | None = None,
        split_version: int = SPLIT_VERSION,
        exclude_images: Sequence[str] = (),
        pixel_format: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        for option in ("proposal_file", "backend_args"):
            if kwargs.get(option):
                raise ConfigError(f"SwinCocoDataset takes no {option}. Use type='CocoDataset'.")
        self.skip_bad = skip_bad
        self.pixel_format = PixelFormat.from_config(pixel_format or dict(strict=split_version > 1))
        self._source_options = dict(
            holdout=holdout,
            ann_format=ann_format,
            subset=subset,
            split_version=split_version,
            exclude_images=exclude_images,
        )
        kwargs.setdefault("data_prefix", {"img": ""})
        super().__init__(*args, **kwargs)

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        config = dict(self._source_options, ann_file=self.ann_file, data_prefix=self.data_prefix)
        self._split = open_split(get_split_source(config), thorough=self.skip_bad, reuse=True)
        raise_on_errors(self._split.problems, self.skip_bad)
        self._check_value_range()
        self._match_classes()
        self._image_indices = np.flatnonzero(self._apply_filter_cfg())
        self._fully_initialized = True
        if self._indices is not None:
            self.get_subset_(self._indices)

    def _check_value_range(self) -> None:
        """Refuse a split in another unit than `pixel_format`, judged by evenly spaced images."""
        if self.pixel_format.is_rgb8:
            return
        split, errors = self._split, []
        indices = range(0, len(split), max(1, -(-len(split) // _RANGE_SAMPLE_IMAGES)))
        for index in indices:
            try:
                converted = self.pixel_format.convert(split.read_pixels(index), split.paths[index])
                self.pixel_format.require_within_range(converted, split.paths[index])
            except DatasetError as error:
                errors.append(error)
        if errors:
            message = f"{errors[0]} This affects {len(errors)} of {len(indices)} sampled images."
            if 2 * len(errors) > len(indices):
                raise DatasetError(message)
            logger.warning("%s", message)

    def _match_classes(self) -> None:
        categories = self._split.annotations.categories
        classes = self._metainfo.get("classes") or categories.names
        classes = (classes,) if isinstance(classes, str) else tuple(classes)
        self._label_map = categories.get_label_map(classes)
        used_labels = np.unique(self._split.instances["label"])
        unknown = [repr(categories.names[i]) for i in used_labels if self._label_map[i] < 0]
        for problem in report_problem(f"{self.ann_file} has classes that the model lacks", unknown):
            if len(unknown) == len(used_labels):
                raise DatasetError(
                    f"{problem.text}, and none that it has. Correct or remove metainfo's classes."
                )
            logger.warning("%s. Their instances are omitted.", problem.text)
        self._metainfo["classes"] = classes
        self._metainfo.setdefault("category_ids", categories.get_ids(classes))

    def _apply_filter_cfg(self) -> np.ndarray:
        """Return which of the split's images to keep."""
        split, filter_cfg = self._split, {} if self.test_mode else self.filter_cfg or {}
        keep = split.image_sizes.min(axis=1, initial=2**31) >= filter_cfg.get("min_size", 0)
        if filter_cfg.get("filter_empty_gt"):
            table = split.annotations.instances
            keep &= np.isin(split.rows, table["image"][self._label_map[table["label"]] >= 0])
        return keep

    @force_full_init
    def __len__(self) -> int:
        return len(self._image_indices)

    @force_full_init
    def get_data_info(self, idx: int) -> dict[str, Any]:
        split, index = self._split, self._image_indices[idx]
        width, height = split.get_image_size(index)
        info = {
            "img_path": split.get_image_path(index),
            "img_id": split.annotations.images.get_id(split.rows[index]),
            "seg_map_path": self._get_seg_map_path(index),
            "height": height,
            "width": width,
            "instances": self._get_instance_dicts(index),
            "pixel_format": self.pixel_format,
            "sample_idx": idx % len(self),
        }
        if self.return_classes:
            classes = self._metainfo["classes"]
            info.update(text=classes, caption_prompt=self.caption_prompt, custom_entities=True)
        return info

    def prepare_data(self, idx: int) -> Any:
        """Run the pipeline, and name the image if OpenCV rejects it."""
        try:
            return super().prepare_data(idx)
        except cv2.error as error:
            info = self.get_data_info(idx)
            raise DatasetError(
                f"{info['img_path']} ({info['width']}×{info['height']}) cannot be transformed: "
                f"{error.err}. If resizing leaves it no rows or columns, raise --image-size or cut "
                "it into tiles."
            ) from None

    def _get_seg_map_path(self, index: int) -> str | None:
        if not self.data_prefix.get("seg"):
            return None
        stem = os.path.splitext(self._split.get_image_name(index))[0]
        return os.path.join(self.data_prefix["seg"], stem + self.seg_map_suffix)

    def _get_instance_dicts(self, index: int) -> list[dict[str, Any]]:
        table = self._split.get_instance_table(index)
        labels = self._label_map[table["label"]]
        columns = (xywh_to_xyxy(table["box"]), labels, table["crowd"], table["mask"])
        instances = []
        for box, label, crowd, mask in zip(*(column.tolist() for column in columns), strict=True):
            if label >= 0:
                instances.append({"ignore_flag": int(crowd), "bbox": box, "bbox_label": label})
                if segmentation := self._split.annotations.segmentations.get(mask):
                    instances[-1]["mask"] = segmentation
        return instances

    @force_full_init
    def get_cat_ids(self, idx: int) -> list[int]:
        labels = self._label_map[self._split.get_instance_table(self._image_indices[idx])["label"]]
        return labels[labels >= 0].tolist()

    @force_full_init
    def get_subset_(self, indices: Sequence[int] | int) -> None:
        if isinstance(indices, int):
            selection = slice(indices) if indices >= 0 else slice(indices, None)
            self._image_indices = self._image_indices[selection]
        else:
            self._image_indices = self._image_indices[list(indices)]

    @force_full_init
    def get_subset(self, indices: Sequence[int] | int) -> "SwinCocoDataset":
        subset = copy.deepcopy(self)
        subset.get_subset_(indices)
        return subset


@DATASETS.register_module()
class SwinShapesDataset(SwinCocoDataset):
    """The quickstart's synthetic shapes, which are generated in `data_root` on first use."""

    def full_init(self) -> None:
        if not self._fully_initialized:
            generate_shapes(self.data_root)
        super().full_init()
