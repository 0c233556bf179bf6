"""The detections in one image, and the image types that a `Detector` accepts."""

import os
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swin_det.apis.video import is_video
from swin_det.data.images import Size, read_pixels
from swin_det.data.pixels import PixelFormat, to_rgb_view
from swin_det.errors import ConfigError, DatasetError, format_suggestion
from swin_det.evaluation.orientation import FRAME_KEYS
from swin_det.structures.instances import Instances
from swin_det.structures.masks import RLE, RLEMasks
from swin_det.visualization import DEFAULT_DRAW_THRESHOLD, draw_instances

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray


@dataclass(frozen=True, eq=False)
class Detections:
    """The N objects detected in one image, by descending score.

    An integer, a slice, an index array or a boolean array selects some, as a new `Detections`.

    Attributes:
        boxes: `(N, 4)` float32, as x1, y1, x2, y2 in the image's pixels.
        scores: `(N,)` float32.
        labels: `(N,)` int64 indices into `classes`.
        masks: N masks in COCO's RLE format, or None if the detector has no mask head.
        image: The path that was passed in, which `draw` reads again, or else a copy of the pixels.
        classes: The class name of each label.
        category_ids: The dataset's category id of each label, or None where it is unknown.
        size: The image's width and height, after applying `orientation`.
        orientation: The EXIF orientation that was applied; 1 for none.
        draw_threshold: The default `score_threshold` of `draw` and `filter`.
        checksum: The CRC-32 of the pixels, if `image` is a path.
        tile_size: The side of the tiles that the image was predicted in, 0 if it is large and
            tiles were found unnecessary, or else None.
        is_saturated: Whether objects may be missing because even the highest limits were reached.
        path: The file, for a result of `Detector.stream` on a file or a directory.
        page: The page of a multi-page file, from 1.
        frame: The index of a video's frame, from 0.
        time: That frame's time, in seconds.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    masks: Sequence[RLE | None] | None = field(repr=False)
    image: ImageLike = field(repr=False)
    classes: tuple[str, ...] = field(repr=False)
    category_ids: tuple[int | str | None, ...] = field(repr=False)
    size: Size = field(repr=False)
    orientation: int = field(default=1, repr=False)
    draw_threshold: float = field(default=DEFAULT_DRAW_THRESHOLD, repr=False)
    checksum: int | None = field(default=None, repr=False)
    tile_size: int | None = field(default=None, repr=False)
    is_saturated: bool = field(default=False, repr=False)
    path: Path | None = field(default=None, repr=False)
    page: int | None = field(default=None, repr=False)
    frame: int | None = field(default=None, repr=False)
    time: float | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> "Detections":
        if isinstance(index, bool | np.bool_):
            raise ConfigError(
                f"The index is the single value {index}, as comparing the list `names` gives. "
                "To select by class, use filter(classes=...)."
            )
        selected = self._to_instances()[index]
        columns = ("boxes", "scores", "labels", "masks")
        return replace(self, **{name: getattr(selected, name) for name in columns})

    def filter(
        self, score_threshold: float | None = None, classes: str | Collection[str] | None = None
    ) -> "Detections":
        """Return the detections that score at least `score_threshold` and are of `classes`.

        Args:
            score_threshold: Defaults to `draw_threshold`, and becomes the result's.
            classes: One class name or several. Defaults to all.
        """
        threshold = validate_score_threshold(score_threshold)
        threshold = self.draw_threshold if threshold is None else threshold
        keep = self.scores >= threshold
        if classes is not None:
            names = {classes} if isinstance(classes, str) else set(classes)
            for name in names.difference(self.classes):
                hint = format_suggestion(str(name), self.classes)
                raise ConfigError(f"The detector has no class {name!r}. {hint}")
            keep &= np.array([name in names for name in self.names], bool)
        return replace(self[keep], draw_threshold=threshold)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.classes[label] for label in self.labels.tolist()]

    def mask(self, index: int) -> np.ndarray:
        """Return the mask of detection `index` as an `(H, W)` boolean array."""
        if self.masks is None or (rle := self.masks[index]) is None:
            raise ConfigError("This detector predicts only boxes, so there are no masks.")
        return RLEMasks.from_rles([rle], *rle["size"]).to_dense()[0]

    def to_coco(self, image_id: int | str = 0, **fields: Any) -> list[dict[str, Any]]:
        """Return one entry of a COCO results file for each detection.

        An entry has no `category_id` if its class's id is unknown.

        Args:
            image_id: The value of each entry's `image_id`.
            **fields: Further values for each entry. `file_name` defaults to the image's path.
        """
        if isinstance(path := self.path or self.image, str | os.PathLike):
            fields.setdefault("file_name", Path(path).as_posix())
        for key in ("page", "frame", "time"):
            if (value := getattr(self, key)) is not None:
                fields.setdefault(key, value)
        frame = dict(zip(FRAME_KEYS, (*self.size, self.orientation), strict=True))
        fields = {k: _to_builtin(v) for k, v in {"image_id": image_id, **frame, **fields}.items()}
        entries = self._to_instances().to_coco(self.category_ids, **fields)  # type: ignore[arg-type]
        for entry, name in zip(entries, self.names, strict=True):
            entry["category_name"] = name
            if entry["category_id"] is None:
                del entry["category_id"]
        return entries

    def draw(
        self, score_threshold: float | None = None, max_side: int | None = None
    ) -> Image.Image:
        """Return a copy of the image with the boxes, masks and labels drawn on it.

        Args:
            score_threshold: The lowest score to draw. Defaults to `draw_threshold`.
            max_side: Downscale the image first, to at most this long side.
        """
        score_threshold = validate_score_threshold(score_threshold)
        max_side = validate_side_length(max_side, "max_side")
        pixels = self.image if isinstance(self.image, np.ndarray) else read_pixels(self.image)[0]
        if self.checksum is not None and zlib.crc32(pixels.data) != self.checksum:
            raise DatasetError(
                f"{self.image} has changed since its objects were detected. Run the detector "
                "again, or pass it a PIL image or an array, whose pixels are kept."
            )
        return draw_instances(
            to_rgb_view(pixels),
            self._to_instances(),
            self.classes,
            score_threshold=self.draw_threshold if score_threshold is None else score_threshold,
            max_side=max_side,
        )

    def _to_instances(self) -> Instances:
        return Instances(self.boxes, self.labels, self.scores, self.masks)


def load_pixels(image: ImageLike, pixel_format: PixelFormat) -> tuple[np.ndarray, int]:
    """Return a new `(H, W, bands)` array, and the EXIF orientation that was applied."""
    if isinstance(image, str | os.PathLike) and is_video(image):
        raise DatasetError(f"{image} is a video. Pass its path alone to Detector.stream.")
    if isinstance(image, str | os.PathLike | Image.Image):
        return read_pixels(image)
    if not isinstance(image, np.ndarray):
        is_file = hasattr(image, "read")
        actual = "an open file" if is_file else type(image).__name__
        hint = " Open it with PIL.Image.open first." if is_file or isinstance(image, bytes) else ""
        raise DatasetError(
            f"Expected a path, a PIL image or a NumPy array, but got {actual}.{hint}"
        )
    if not pixel_format.is_rgb8:
        if image.ndim not in (2, 3) or image.size == 0 or image.dtype.kind not in "iuf":
            raise DatasetError(
                f"An array must be (H, W) or (H, W, bands), with {pixel_format.describe()}; this "
                f"one is {image.shape}, {image.dtype}. Pass several images as a list."
            )
        return np.atleast_3d(image).copy(), 1
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or image.size == 0:
        raise DatasetError(
            f"An array must be (H, W, 3), RGB and uint8; this one is {image.shape}, {image.dtype}. "
            "Convert it, and pass several images as a list."
        )
    return image.copy(), 1  # A video loop overwrites its buffer.


def validate_score_threshold(value: object) -> float | None:
    """Return `value` as a float from 0 to 1, or None. Raise `ConfigError` for anything else."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ConfigError(f"The score threshold must be a number from 0 to 1, not {value!r}.")
    return float(value)


def validate_side_length(value: object, name: str) -> int | None:
    """Return `value` as a positive int, or None. Raise `ConfigError` about `name` otherwise."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ConfigError(
            f"{name} must be one positive integer, the long side in pixels, not {value!r}."
        )
    return int(value)


def validate_count(value: object, name: str, minimum: int, maximum: int) -> int | None:
    """Return `value` as an int within the bounds, or None. Raise `ConfigError` otherwise."""
    if value is None:
        return None
    if type(value) is bool or not (
        isinstance(value, Integral) and minimum <= int(value) <= maximum
    ):
        raise ConfigError(
            f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}."
        )
    return int(value)


def _to_builtin(value: Any) -> Any:
    """Convert paths and NumPy or PyTorch numbers to types that `json` serializes."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
