"""`Detector`: run a trained checkpoint on images."""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, TypeVar, overload

import numpy as np
import torch
from PIL import Image

from swin_det.apis.detections import (
    Detections,
    ImageLike,
    load_pixels,
    validate_count,
    validate_score_threshold,
    validate_side_length,
)
from swin_det.apis.inputs import InputImage, find_inputs, iter_images
from swin_det.apis.tile_selection import TileSelector
from swin_det.checkpoint import CheckpointSource
from swin_det.data.validation import MAX_SIDE
from swin_det.errors import ConfigError, DatasetError, format_suggestion
from swin_det.openmmlab.config.stored import get_stored_threshold
from swin_det.openmmlab.config.tiling import MIN_TILE_SIZE, get_tile_size, get_training_scale
from swin_det.openmmlab.datasets import to_instances
from swin_det.openmmlab.inference import Batch, InferencePipeline
from swin_det.openmmlab.limits import MAX_LIMIT, get_test_config, set_detection_limit
from swin_det.openmmlab.models.graph_steps import install_graph_steps
from swin_det.openmmlab.predictor import CONFIDENT_SCORE, GPU_BATCH_SIZE, Outputs, Predictor
from swin_det.openmmlab.restore import ConfigSource, restore_detector
from swin_det.structures.instances import Instances
from swin_det.structures.tiles import TileGrid
from swin_det.utils.concurrency import iter_batches, map_in_threads, prefetch_in_thread
from swin_det.utils.memory import release_free_memory
from swin_det.visualization import DEFAULT_DRAW_THRESHOLD

Item = TypeVar("Item")
Result = TypeVar("Result")

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_MAX_THREADS_PER_STAGE = 6
_MAX_BATCH_SIZE = 256
_MAX_CPU_TILE_BATCH_SIZE = 6
_CPU_BATCH_PIXELS = 1_000_000  # One image of COCO's size.
_HUGE_IMAGE_BYTES = 2**28


@dataclass
class Sample:
    """One image on its way through `Detector.preprocess`, `forward` and `postprocess`.

    Attributes:
        image: The path, or the pixels if there is none or they are kept for drawing.
        size: The image's width and height.
        orientation: The EXIF orientation that was applied.
        checksum: The CRC-32 of the pixels, if `image` is a path.
        batch: The model's input, unless tiles are certain, until `forward` has run.
        converted: The full-size pixels that tiles are cut from, until `forward` has run.
        predictions: The model's outputs on the CPU, or the merged tiles, after `forward` has run.
        tile_size: As in `Detections`.
        is_saturated: As in `Detections`.
    """

    image: ImageLike
    size: tuple[int, int]
    orientation: int
    checksum: int | None = None
    batch: Batch = field(default_factory=dict)
    converted: np.ndarray | None = None
    predictions: Outputs | Instances = field(default_factory=dict)
    tile_size: int | None = None
    is_saturated: bool = False


class Detector:
    """A trained detector. Call it with an image for `Detections`, or with a list for a list.

    Args:
        checkpoint: A file, a URL, a work dir (its best checkpoint, else its last), or a name in
            `swin-det models`.
        config: A config's path or name, for a checkpoint made elsewhere or with custom modules.
        score_threshold: Keep detections that score higher. Defaults to the model's `score_thr`.
        device: Defaults to CUDA if it is available, else the CPU.
        precision: "float32", "bfloat16" or "float16". Box geometry is always float32.
        image_size: The long side to resize images to, instead of the checkpoint's.
        tile_size: Predict in overlapping tiles of this side, in image pixels; 0 never does. By
            default, an image far larger than the training images is tiled if it is a wider scene.
        max_detections: A fixed limit for each image. By default the limits grow as needed.
        batch_size: The most images of one size, or tiles, in a forward pass. Defaults to 4 on a
            GPU. On a CPU, it is 1 for images, and up to 6 for small tiles.
        cuda_graphs: On a GPU, replay the model from a CUDA graph when an input shape recurs.

    Attributes:
        classes: The class name of each label.
        category_ids: The dataset's category id of each label, or None where it is unknown.
        best_threshold: The score threshold with the best F1 in validation, if it is stored.
        pixel_format: The depth, band count and value range of the training images. Arrays are
            `(H, W, 3)` uint8 RGB for ordinary images, and otherwise `(H, W, bands)` like those.
        model: The MMDetection model.
        num_threads: The size of each thread pool before and after the model.
    """

    def __init__(
        self,
        checkpoint: CheckpointSource,
        config: ConfigSource | None = None,
        *,
        score_threshold: float | None = None,
        device: str | torch.device | None = None,
        precision: str = "float32",
        image_size: int | None = None,
        tile_size: int | None = None,
        max_detections: int | None = None,
        batch_size: int | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        if str(precision) not in PRECISIONS:
            hint = format_suggestion(str(precision), PRECISIONS)
            raise ConfigError(f"Unknown precision {precision!r}. {hint}")
        image_size = validate_side_length(image_size, "The image size")
        score_threshold = validate_score_threshold(score_threshold)
        if tile_size != 0:
            tile_size = validate_count(tile_size, "A nonzero tile size", MIN_TILE_SIZE, MAX_SIDE)
        self.max_detections = validate_count(max_detections, "max_detections", 1, MAX_LIMIT)
        batch_size = validate_count(batch_size, "The batch size", 1, _MAX_BATCH_SIZE)
        self.precision, self.device = precision, _resolve_device(device)
        restored = restore_detector(checkpoint, config, image_size=image_size)
        self.pipeline = InferencePipeline(restored.config)
        self.pixel_format = self.pipeline.pixel_format
        self.model = restored.model.to(self.device).requires_grad_(False)
        if self.max_detections:
            set_detection_limit(self.model, self.max_detections)
        if self.device.type == "cuda":
            install_graph_steps(self.model, cuda_graphs)
        self.best_threshold = get_stored_threshold(restored.meta)
        self._batch_size = batch_size or (GPU_BATCH_SIZE if self.device.type == "cuda" else 1)
        self.predictor = Predictor(
            self.model,
            self.pipeline,
            self.model.test_step,
            batch_size or _choose_tile_batch_size(self.device, self.pipeline),
            grows_limits=self.max_detections is None,
            confident_score=min(self.best_threshold or 1, CONFIDENT_SCORE),
        )
        self.tile_size = (
            (get_tile_size(restored.config) or None) if tile_size is None else tile_size
        )
        self._tile_selector = TileSelector(self.predictor, get_training_scale(restored.config))
        self.classes, self.category_ids = restored.classes, restored.category_ids
        # On the CPU, the model's own threads occupy every core.
        spare_cores = 1 if self.device.type == "cpu" else (os.cpu_count() or 1) // 2
        self.num_threads = min(max(spare_cores, 1), _MAX_THREADS_PER_STAGE)
        self._model_config = restored.config["model"]
        self._default_threshold = get_test_config(self.model).get("score_thr", 0.0)
        self.score_threshold = score_threshold
        release_free_memory()  # The checkpoint's tensors. Other threads could not reuse them.

    @property
    def score_threshold(self) -> float | None:
        """None means the model's `score_thr`. It can be set between calls."""
        return self._score_threshold

    @score_threshold.setter
    def score_threshold(self, value: float | None) -> None:
        self._score_threshold = value = validate_score_threshold(value)
        # The model filters before NMS, and so computes no masks that would be discarded.
        if "score_thr" in (test_config := get_test_config(self.model)):
            test_config["score_thr"] = self._default_threshold if value is None else value

    @property
    def draw_threshold(self) -> float:
        """The score from which detections are drawn and counted as objects."""
        thresholds = (self.score_threshold, self.best_threshold, DEFAULT_DRAW_THRESHOLD)
        return next(value for value in thresholds if value is not None)

    @overload
    def __call__(self, images: ImageLike) -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, images: Iterable[ImageLike]) -> list[Detections]: ...

    def __call__(self, images: Any) -> Detections | list[Detections]:
        """Detect objects in paths, PIL images or arrays; see `pixel_format`."""
        single_types = str | bytes | os.PathLike | Image.Image | np.ndarray | torch.Tensor
        is_single = isinstance(images, single_types) or hasattr(images, "read")
        if is_single or not isinstance(images, Iterable):
            return self.postprocess(self.forward(self.preprocess(images)))
        return list(self.stream(images))

    def stream(self, source: str | os.PathLike[str] | Iterable[ImageLike]) -> Iterator[Detections]:
        """Yield each image's detections in order, with a bounded number of images in memory.

        Args:
            source: A video, a multi-page file, a directory to search recursively, or an iterable
                of what the detector can be called with.

        Raises:
            DatasetError: At the first unreadable input, or at the end of a truncated video.
        """
        if isinstance(source, str | os.PathLike):
            listing = find_inputs([source])
            if listing.errors:
                raise DatasetError("\n".join(listing.errors))
            for image, detections in self.detect_inputs(iter_images(listing.files), _get_second):
                if detections is None:
                    raise DatasetError(image.error)
                yield detections
            return
        samples: Iterable[Sample]
        if isinstance(source, Sequence) and not any(isinstance(i, Image.Image) for i in source):
            samples = map_in_threads(self.preprocess, source, self.num_threads)
        else:
            # An iterator may reuse its buffer or file, and PIL decodes lazily without a lock.
            samples = map(self.preprocess, source)
        finished = self._forward_in_batches(samples, lambda sample: sample)
        yield from map_in_threads(self.postprocess, finished, self.num_threads)

    def detect_inputs(
        self,
        images: Iterable[InputImage],
        finish: Callable[[InputImage, Detections], Result],
        keep_pixels: bool = False,
    ) -> Iterator[tuple[InputImage, Result | None]]:
        """Yield each image with the result of `finish`, or with None and its `error` set.

        Only the model runs on the calling thread. `keep_pixels` is as in `preprocess`.
        """

        def preprocess(image: InputImage) -> tuple[InputImage, Sample | None]:
            decoded, image.decoded, path = image.decoded, None, image.file.path
            try:
                if decoded is not None:
                    return image, self.preprocess_pixels(*decoded, image.describe())
                return image, None if image.error else self.preprocess(path, keep_pixels)
            except DatasetError as error:
                image.error = str(error) if str(path) in str(error) else f"{path}: {error}"
                return image, None

        def postprocess(item: tuple[InputImage, Sample | None]) -> tuple[InputImage, Result | None]:
            image, sample = item
            if sample is None:
                return image, None
            source: Any = dict(image.position, path=image.file.path)
            return image, finish(image, replace(self.postprocess(sample), **source))

        items = map_in_threads(preprocess, prefetch_in_thread(images), self.num_threads)
        finished = self._forward_in_batches(items, itemgetter(1))
        return map_in_threads(postprocess, finished, self.num_threads)

    def preprocess(self, image: ImageLike, keep_pixels: bool = False) -> Sample:
        """Decode and resize one image. It is thread-safe.

        Args:
            image: A path, a PIL image or an array.
            keep_pixels: Keep a file's pixels in the result instead of its path.
        """
        pixels, orientation = load_pixels(image, self.pixel_format)
        if not isinstance(image, str | os.PathLike):
            return self.preprocess_pixels(pixels, orientation)
        sample = self.preprocess_pixels(pixels, orientation, os.fspath(image))
        if not keep_pixels:
            sample.image, sample.checksum = image, zlib.crc32(pixels.data)
        return sample

    def preprocess_pixels(
        self, pixels: np.ndarray, orientation: int = 1, name: str = "The image"
    ) -> Sample:
        """Like `preprocess`, for decoded `(H, W, bands)` pixels. `name` is for error messages."""
        if pixels.nbytes > _HUGE_IMAGE_BYTES:
            release_free_memory()  # The decoder's own copy is larger still.
        size, converted = (pixels.shape[1], pixels.shape[0]), self.pipeline.convert(pixels, name)
        sample = Sample(pixels, size, orientation)
        if self.tile_size and max(size) > self.tile_size:
            sample.converted, sample.tile_size = converted, self.tile_size
            return sample
        sample.batch = self.pipeline.prepare(converted)
        if self.tile_size is None and self._tile_selector.list_candidates(size):
            sample.converted = converted
        return sample

    def forward(self, sample: Sample) -> Sample:
        """Run the model, and return `sample` with its predictions. Call it from one thread."""
        self._forward_batch([sample])
        return sample

    def postprocess(self, sample: Sample) -> Detections:
        """Sort and filter the predictions, and encode their masks. It is thread-safe."""
        instances, threshold = sample.predictions, self._score_threshold
        if not isinstance(instances, Instances):
            instances = to_instances(instances)
        assert instances.scores is not None
        order = np.argsort(-instances.scores, kind="stable")[: self.max_detections]
        if threshold is not None:  # Not every detector has `score_thr`.
            order = order[instances.scores[order] > threshold]
        return Detections(
            boxes=instances.boxes[order],
            scores=instances.scores[order],
            labels=instances.labels[order],
            masks=instances[order].masks,
            image=sample.image,
            classes=self.classes,
            category_ids=self.category_ids,
            size=sample.size,
            orientation=sample.orientation,
            draw_threshold=self.draw_threshold,
            checksum=sample.checksum,
            tile_size=sample.tile_size,
            is_saturated=sample.is_saturated,
        )

    def describe_state(self) -> list[Any]:
        """Return the weight checksums and options that determine the results, for a fingerprint."""
        tensors = (tensor.cpu().contiguous() for tensor in self.model.state_dict().values())
        checksums = [
            zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data) for tensor in tensors
        ]
        options = self.classes, self.category_ids, self.score_threshold, self.precision
        preprocessing = self.pixel_format.to_config(), self.pipeline.transforms
        limits = self.tile_size, self.max_detections, self._tile_selector.training_scale
        return [checksums, self._model_config, *preprocessing, *options, *limits]

    def _forward_in_batches(
        self, items: Iterable[Item], get_sample: Callable[[Item], Sample | None]
    ) -> Iterator[Item]:
        """Batch only inputs of one shape: padding an image would change its detections."""

        def get_input_shape(item: Item) -> object:
            sample = get_sample(item)
            return sample and sample.batch and sample.batch["inputs"][0].shape

        for batch in iter_batches(items, self._batch_size, get_input_shape):
            self._forward_batch([*filter(None, map(get_sample, batch))])
            yield from batch

    def _forward_batch(self, samples: list[Sample]) -> None:
        is_mixed = self.precision != "float32"
        dtype = PRECISIONS[self.precision] if is_mixed else None
        with torch.no_grad(), torch.autocast(self.device.type, dtype, enabled=is_mixed):
            if whole := [sample for sample in samples if sample.batch]:
                results = self.predictor.predict([sample.batch for sample in whole])
                for sample, result in zip(whole, results, strict=True):
                    sample.predictions, sample.is_saturated = result
            for sample in samples:
                self._predict_tiles(sample)
                sample.batch, sample.converted = {}, None

    def _predict_tiles(self, sample: Sample) -> None:
        if sample.converted is None:
            return
        if sample.tile_size is None:
            # Masks of a huge image are costly to encode, and tiles may replace them.
            assert isinstance(sample.predictions, dict)
            whole = to_instances(sample.predictions | {"masks": None})
            sample.tile_size = self._tile_selector.select_tile_size(sample.converted, whole)
        if sample.tile_size:
            grid = TileGrid(sample.size, sample.tile_size)
            result = self.predictor.predict_tiles(sample.converted, grid)
            sample.predictions, sample.is_saturated = result


def _get_second(_: object, second: Item) -> Item:
    return second


def _choose_tile_batch_size(device: torch.device, pipeline: InferencePipeline) -> int:
    """On a CPU, small tiles share a pass, which reads each weight once for all of them."""
    if device.type == "cuda":
        return GPU_BATCH_SIZE
    side = pipeline.get_square_side() or MAX_SIDE
    return min(max(_CPU_BATCH_PIXELS // side**2, 1), _MAX_CPU_TILE_BATCH_SIZE)


def _resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"Cannot use the device {device!r} ({reason}). Try 'cpu'.") from None
