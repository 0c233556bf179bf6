"""Compare an exported file in ONNX Runtime with the PyTorch model that it came from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import torch
from torch.overrides import TorchFunctionMode

from swin_det.apis.detections import Detections
from swin_det.apis.detector import Detector
from swin_det.data import PixelFormat
from swin_det.errors import SwinDetError
from swin_det.openmmlab.limits import get_test_config
from swin_det.ops.mask_pasting import paste_masks

THRESHOLD_NAME = "score_threshold"  # The initializer's name in the exported graph.

_SYNTHETIC_SIZES = ((301, 433), (700, 523))
_MAX_ATTEMPTS = 3
_MAX_FEATURE_ERROR = 1e-3


class ExportError(SwinDetError):
    """An exported file that does not reproduce PyTorch's results. The argument says how."""

    def __str__(self) -> str:
        return (
            f"The exported model disagrees with PyTorch: {self.args[0]}. No file was written. "
            "Please report this, with the output of `swin-det env`."
        )


def verify_detector(path: Path, detector: Detector, images: Sequence[np.ndarray]) -> str:
    """Raise `ExportError` unless every detection matches, on synthetic images and on `images`.

    Both sides use a score threshold of 0, so that any image exercises every layer.

    Returns:
        A sentence with the number of detections that were compared.
    """
    options = onnxruntime.SessionOptions()
    zero = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((), np.float32))
    options.add_initializer(THRESHOLD_NAME, zero)
    session = open_session(path, options)
    images = [*(_generate_image(size, detector.pixel_format) for size in _SYNTHETIC_SIZES), *images]
    # The file has fixed limits, and takes an image whole.
    settings = detector.score_threshold, detector.tile_size, detector.predictor.grows_limits
    detector.score_threshold, detector.tile_size, detector.predictor.grows_limits = 0.0, 0, False
    try:
        detection_count = sum(_verify_image(session, detector, image) for image in images)
    finally:
        detector.score_threshold, detector.tile_size, detector.predictor.grows_limits = settings
    if detection_count == 0:
        raise SwinDetError(
            "The exported model cannot be verified, because the detector returns nothing even at "
            "a score threshold of 0. No file was written. Pass an image with objects to --check-on."
        )
    return f"all {detection_count} detections in {len(images)} images match PyTorch's"


def verify_backbone(path: Path, backbone: Any) -> str:
    """Raise `ExportError` unless the feature maps match. Return a sentence with the error."""
    session, errors = open_session(path), []
    generator = torch.Generator().manual_seed(0)
    channels = backbone.patch_embed.projection.in_channels
    for shape in ((1, channels, 301, 433), (2, channels, 33, 47)):
        images = torch.randn(shape, generator=generator)
        outputs = session.run(None, {"images": images.numpy()})
        for actual, expected in zip(outputs, backbone(images), strict=True):
            errors.append(float((torch.from_numpy(actual) - expected).norm() / expected.norm()))
    if not np.max(errors) < _MAX_FEATURE_ERROR:  # NaN fails too.
        raise ExportError(f"the relative error of its features is {np.max(errors):.1e}")
    return f"its features are within {max(errors):.1e} of PyTorch's"


def count_matches(
    expected: Detections, outputs: Sequence[np.ndarray], mask_threshold: float
) -> int:
    """Return the number of one-to-one matches in label, score, box and mask with `outputs`."""
    boxes, scores, labels, *mask_outputs = outputs
    long_sides = (expected.boxes[:, 2:] - expected.boxes[:, :2]).max(axis=1, keepdims=True)
    distances = np.abs(expected.boxes[:, None] - boxes).max(axis=2)
    is_candidate = (
        (expected.labels[:, None] == labels)
        & (np.abs(expected.scores[:, None] - scores) < 1e-3)
        & (distances < 0.05 + 1e-3 * long_sides)
    )
    match_count = 0
    for row in range(len(expected)):
        if not is_candidate[row].any():
            continue
        column = np.where(is_candidate[row], distances[row], np.inf).argmin()
        is_candidate[:, column] = False
        if not mask_outputs or _masks_match(
            expected.mask(row), mask_outputs[0][column], boxes[column], mask_threshold
        ):
            match_count += 1
    return match_count


def _masks_match(
    expected: np.ndarray, probabilities: np.ndarray, box: np.ndarray, threshold: float
) -> bool:
    grids, boxes = torch.from_numpy(probabilities[None]), torch.from_numpy(box[None])
    actual = paste_masks(grids, boxes, len(expected), expected.shape[1], threshold).to_dense()[0]
    return bool(np.count_nonzero(actual != expected) <= 2 + 0.01 * np.count_nonzero(expected))


def _verify_image(session: Any, detector: Detector, image: np.ndarray) -> int:
    """Return the number of detections, all of which must match.

    Rounding can resolve a near tie in top-k or NMS differently on the two sides. Noise of one
    intensity level removes such a tie but not a wrong graph, so a mismatch is retried with noise.
    """
    mask_threshold = get_test_config(detector.model).get("mask_thr_binary", 0.5)
    generator = np.random.default_rng(0)
    for _ in range(_MAX_ATTEMPTS):
        with _StableTopK():
            expected = detector.postprocess(detector.forward(detector.preprocess_pixels(image)))
        outputs = session.run(None, {"image": to_graph_input(image, detector.pixel_format)})
        match_count = count_matches(expected, outputs, mask_threshold)
        total_count = max(len(expected), len(outputs[0]))
        if match_count == total_count:
            return total_count
        noise = generator.integers(0, 2, image.shape, np.uint8)
        image = image * (1 + 1e-3 * noise) if image.dtype.kind == "f" else image ^ noise
    size = f"{image.shape[1]}×{image.shape[0]}"
    raise ExportError(f"at {size}, only {match_count} of {total_count} detections match")


class _StableTopK(TorchFunctionMode):
    """Makes `Tensor.topk(k)` prefer the lower index among equal values, as ONNX specifies.

    PyTorch leaves that order undefined, and equal scores are common where every ReLU is inactive.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.topk and len(args) == 2 and not kwargs:
            values, indices = args[0].sort(descending=True, stable=True)
            return torch.return_types.topk((values[..., : args[1]], indices[..., : args[1]]))
        return func(*args, **(kwargs or {}))


def to_graph_input(image: np.ndarray, pixel_format: PixelFormat) -> np.ndarray:
    """Return `(H, W, bands)` pixels as the exported graph takes them."""
    if pixel_format.is_rgb8:
        return pixel_format.convert(image)
    shape = (*image.shape[:2], pixel_format.band_count)
    return np.ascontiguousarray(np.broadcast_to(image, shape), np.float32)


def open_session(model: Path | bytes, options: Any = None) -> Any:
    """Return an ONNX Runtime session on the CPU, with PyTorch's number of threads."""
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _generate_image(size: tuple[int, int], pixel_format: PixelFormat) -> np.ndarray:
    """Return smooth random pixels of the given height and width, within the format's range."""
    coarse = np.random.default_rng(0).integers(0, 256, (9, 12, pixel_format.band_count), np.uint8)
    image = np.atleast_3d(cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_CUBIC))
    if pixel_format.value_range is None:
        return image
    low, high = np.transpose(pixel_format.value_range)
    dtype = {"uint8": np.uint8, "int": np.int64, "float": np.float32}[pixel_format.sample_type]
    return (low + image / 255 * (high - low)).astype(dtype)
