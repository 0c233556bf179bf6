"""Image preprocessing in traceable operators, for the exported model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swin_det.data.pixels import CLIP_RANGE, NO_DATA_MAGNITUDE, NO_DATA_VALUES, PixelFormat

_WEIGHT_SCALE = 2048  # OpenCV's bilinear weights are integers with this sum.


class PreprocessGraph(nn.Module):
    """mmdet's `Resize` and `DetDataPreprocessor` for one image of any size.

    Args:
        scale: The `scale` of the test pipeline's `Resize`.
        keep_ratio: The `keep_ratio` of that `Resize`.
        preprocessor: The model's `DetDataPreprocessor`.
        pixel_format: The pixels that the model takes.
    """

    def __init__(
        self, scale: tuple[int, int], keep_ratio: bool, preprocessor: Any, pixel_format: PixelFormat
    ) -> None:
        super().__init__()
        self.scale, self.keep_ratio, self.preprocessor = scale, keep_ratio, preprocessor
        self.pixel_format = pixel_format

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map `(H, W, 3)` uint8 RGB, or else float32 `(H, W, bands)`, to the network's inputs.

        Returns:
            The padded `(1, C, H', W')` batch, the resized width and height, and the scale factors.
        """
        sides = [torch.scalar_tensor(image.shape[axis], dtype=torch.int64) for axis in (1, 0)]
        size = torch.stack(sides).double()
        resized_size = self._compute_resized_size(size)
        width, height = (_to_symbolic_size(side) for side in resized_size)
        pixels = self._normalize(resize_like_opencv(self._convert(image), width, height))
        divisor = self.preprocessor.pad_size_divisor
        padding = [(side + divisor - 1) // divisor * divisor - side for side in (width, height)]
        batch = F.pad(pixels, (0, padding[0], 0, padding[1]), value=self.preprocessor.pad_value)
        return batch[None], resized_size.float(), (resized_size / size).float()

    def _convert(self, image: Tensor) -> Tensor:
        """Do what `PixelFormat.convert` does."""
        if self.pixel_format.value_range is None:
            return image
        low, high = image.new_tensor(self.pixel_format.value_range).unbind(1)
        scaled = (image - low) * (255 / (high - low))
        is_fill_value = (image.abs() >= NO_DATA_MAGNITUDE) & ~image.isinf()
        is_no_data = is_fill_value | (image[..., None] == image.new_tensor(NO_DATA_VALUES)).any(-1)
        is_no_data = is_no_data & ((image < low) | (image > high))
        scaled = scaled.masked_fill(scaled.isnan() | is_no_data, 0).clamp(*CLIP_RANGE)
        return scaled.expand(-1, -1, self.pixel_format.channel_count)

    def _compute_resized_size(self, size: Tensor) -> Tensor:
        if not self.keep_ratio:
            return torch.tensor(self.scale)
        limits = size.new_tensor([max(self.scale), min(self.scale)])
        factor = (limits / torch.stack([size.max(), size.min()])).min()
        return (size * factor + 0.5).long().clamp(min=1)

    def _normalize(self, image: Tensor) -> Tensor:
        pixels = image.permute(2, 0, 1).float()
        # mmdet loads BGR, so a model without channel conversion was trained on BGR.
        if not self.preprocessor._channel_conversion and len(pixels) == 3:
            pixels = pixels.flip(0)
        if self.preprocessor._enable_normalize:
            pixels = (pixels - self.preprocessor.mean) / self.preprocessor.std
        return pixels


def resize_like_opencv(image: Tensor, width: int, height: int) -> Tensor:
    """Resize an `(H, W, C)` image as `cv2.resize` does, which for uint8 is in fixed point.

    ONNX's Resize operator differs from OpenCV by up to one intensity level.
    """
    top, bottom, y_weight = _compute_neighbors(image.shape[0], height)
    left, right, x_weight = _compute_neighbors(image.shape[1], width)
    x_weight, y_weight = x_weight[:, None], y_weight[:, None, None]
    if image.is_floating_point():
        rows = torch.lerp(image.index_select(0, top), image.index_select(0, bottom), y_weight)
        return torch.lerp(rows.index_select(1, left), rows.index_select(1, right), x_weight)
    x_weight, y_weight = ((w * _WEIGHT_SCALE).round().int() for w in (x_weight, y_weight))
    # Flat rows, because broadcasting over a last axis of three is slow in ONNX Runtime.
    x_weight, y_weight = x_weight.expand(-1, image.shape[2]).flatten(), y_weight[..., 0]

    def interpolate_rows(rows: Tensor) -> Tensor:
        first, second = (
            image.index_select(0, rows).index_select(1, x).flatten(1).int() for x in (left, right)
        )
        return (first * (_WEIGHT_SCALE - x_weight) + second * x_weight) // 2**4

    upper = interpolate_rows(top) * (_WEIGHT_SCALE - y_weight) // 2**16
    lower = interpolate_rows(bottom) * y_weight // 2**16
    return ((upper + lower + 2) // 2**2).unflatten(1, (width, image.shape[2]))


def _compute_neighbors(in_size: int, out_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each output pixel's two nearest input indices, and the weight of the second."""
    in_length, out_length = (torch.scalar_tensor(n, dtype=torch.int64) for n in (in_size, out_size))
    step = 1 / (out_length.double() / in_length.double())
    centers = ((torch.arange(out_size).double() + 0.5) * step - 0.5).float()
    floors = centers.floor()
    first, second = ((floors.long() + i).clamp(min=0).minimum(in_length - 1) for i in (0, 1))
    return first, second, centers - floors


def _to_symbolic_size(side: Tensor) -> int:
    length = side.item()
    torch._check(length >= 1)
    return length  # type: ignore[return-value]
