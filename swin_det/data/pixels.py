"""Mapping pixels of any depth and band count to a model's input, and to an RGB view."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from swin_det.errors import ConfigError, DatasetError

MAX_BANDS = 128  # OpenCV resizes no more channels.
# Input beyond these values on the 0-255 scale is clipped: four times the range on each side.
CLIP_RANGE = (-4 * 255.0, 5 * 255.0)
# Conventional no-data values of rasters, and the magnitude of fill values such as ±float32 max.
NO_DATA_VALUES = (-9999.0, -32767.0, -32768.0, -99999.0, -(2.0**31))
NO_DATA_MAGNITUDE = 1e19

_SAMPLE_TYPE_TITLES = {"uint8": "8-bit", "int": "16-bit or wider", "float": "floating-point"}
_RANGE_PERCENTILES = (0.1, 99.9)
_VIEW_PERCENTILES = (0.5, 99.9)
_SAMPLED_PIXELS = 2**14  # per image
_MIN_FULL_RANGE_MAXIMUM = 2**14  # A 16-bit file with no value this high has 14 bits or fewer.
_MIN_UNNORMALIZED_RANGE = 50  # In a range this wide, input from 0 to 1 is almost constant.


@dataclass(frozen=True)
class PixelFormat:
    """The pixels that a model takes. The default is 8-bit RGB.

    Attributes:
        sample_type: "uint8", "int" for any wider integer, or "float".
        value_range: For each band, the two values that map to 0 and 255; None for 8-bit RGB.
        mean: Each channel's mean on that scale; None for 8-bit RGB.
        std: Each channel's standard deviation, likewise.
        strict: For 8-bit RGB. If False, extra bands are dropped and 16-bit values are divided by
            256 whatever their range, as for checkpoints that record no pixel format.
    """

    sample_type: str = "uint8"
    value_range: tuple[tuple[float, float], ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    strict: bool = True

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | None) -> "PixelFormat":
        """Validate the result of `to_config`, which may come from an untrusted checkpoint."""
        try:
            given = cls(**(config or {}))
            if given.value_range is None:
                return cls(strict=bool(given.strict))
            ranges = tuple((float(low), float(high)) for low, high in given.value_range)
            mean, std = (
                tuple(map(float, item)) if item else None for item in (given.mean, given.std)
            )
            is_valid = given.sample_type in _SAMPLE_TYPE_TITLES and 0 < len(ranges) <= MAX_BANDS
        except (TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid or not all(-np.inf < low < high < np.inf for low, high in ranges):
            raise ConfigError(
                "pixel_format needs a sample_type of 'uint8', 'int' or 'float', and a value_range "
                "with one increasing (low, high) pair for each band."
            )
        return cls(given.sample_type, ranges, mean, std)

    def to_config(self) -> dict[str, Any]:
        """Return the fields that are set, as plain data."""
        return {key: value for key, value in dataclasses.asdict(self).items() if value is not None}

    @property
    def is_rgb8(self) -> bool:
        return self.value_range is None

    @property
    def band_count(self) -> int:
        return len(self.value_range) if self.value_range else 3

    @property
    def accepted_band_counts(self) -> tuple[int, ...]:
        return (1, 3) if self.band_count == 3 else (self.band_count,)

    @property
    def channel_count(self) -> int:
        """The model's input channels. One band is repeated, so that RGB weights apply as is."""
        return 3 if self.band_count == 1 else self.band_count

    def describe(self) -> str:
        """Return the sample type and band count, for messages."""
        return _describe(self.sample_type, self.band_count)

    def convert(self, pixels: np.ndarray, name: str = "the image") -> np.ndarray:
        """Map `(H, W, bands)` to `(H, W, channel_count)`: uint8 for 8-bit RGB, or else float32.

        Raises:
            DatasetError: If the pixels have another type or band count. It starts with `name`.
        """
        sample_type, band_count = get_sample_type(pixels.dtype), pixels.shape[2]
        is_scalable = self.is_rgb8 and sample_type == "int"
        fits_bands = band_count in self.accepted_band_counts
        if not (sample_type == self.sample_type or is_scalable) or (self.strict and not fits_bands):
            if sample_type == "uint8" and band_count == 3 and (pixels == pixels[..., :1]).all():
                band_count = 1  # The reader expands 8-bit gray to RGB.
            raise DatasetError(
                f"{name} has {_describe(sample_type, band_count)}, and the model takes "
                f"{self.describe()}. Convert it, or train on images like it."
            )
        if self.value_range:
            low, high = np.array(self.value_range, np.float32).T
            with np.errstate(over="ignore"):
                scaled = (pixels.astype(np.float32) - low) * (np.float32(255) / (high - low))
            if pixels.dtype.kind != "u":
                scaled[_is_no_data(pixels) & ((pixels < low) | (pixels > high))] = 0
            pixels = np.nan_to_num(scaled, copy=False).clip(*CLIP_RANGE)
        elif sample_type == "int":
            if self.strict and not _MIN_FULL_RANGE_MAXIMUM <= pixels.max() < 2**16:
                raise DatasetError(
                    f"{name} has values up to {pixels.max():,}, which do not span the 16-bit "
                    "range, and the model takes 8-bit pixels. Rescale it, or train on such images."
                )
            pixels = (pixels.astype(np.int64).clip(0, 2**16 - 1) >> 8).astype(np.uint8)
        if pixels.shape[2] < self.channel_count:
            return pixels[..., :1].repeat(3, axis=2)
        return np.ascontiguousarray(pixels[..., : self.channel_count])

    def require_within_range(self, converted: np.ndarray, name: str) -> None:
        """Raise a `DatasetError` if the result of `convert` shows data in another unit."""
        if not self.value_range:
            return
        sample = sample_pixels(converted)
        if np.isin(sample, CLIP_RANGE).mean() > 0.5:
            fault = "values far outside the model's range of"
        elif self._is_normalized(sample):
            fault = "only values between -1 and 1, and the model's range is"
        else:
            return
        raise DatasetError(
            f"{name} has {fault} {np.min(self.value_range):.6g} to {np.max(self.value_range):.6g}. "
            "Convert it to the bit depth and unit of the training images."
        )

    def _is_normalized(self, converted: np.ndarray) -> bool:
        """Return whether the input was fractions up to 1, although `value_range` is far wider."""
        low, high = np.array(self.value_range).T
        if self.sample_type != "float" or (high - low).max() < _MIN_UNNORMALIZED_RANGE:
            return False
        values = (converted * (high - low) / 255 + low)[converted != 0]  # 0 can be no-data.
        has_fractions = (np.abs(values - values.round()) > 0.01).any()
        return bool(has_fractions and np.abs(values).max() < 1.01)


def _is_no_data(pixels: np.ndarray) -> np.ndarray:
    is_fill_value = np.isfinite(pixels) & (np.abs(pixels) >= NO_DATA_MAGNITUDE)
    return is_fill_value | np.isin(pixels, NO_DATA_VALUES)


def get_sample_type(dtype: np.dtype) -> str:
    """Return the `PixelFormat.sample_type` of a NumPy dtype."""
    if dtype == np.uint8:
        return "uint8"
    return "float" if dtype.kind == "f" else "int"


def _describe(sample_type: str, band_count: int) -> str:
    return f"{band_count} {_SAMPLE_TYPE_TITLES[sample_type]} band{'' if band_count == 1 else 's'}"


def sample_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return a fixed random `(K, 1, C)` sample of an `(H, W, C)` image."""
    flat = pixels.reshape(-1, 1, pixels.shape[2])
    if len(flat) <= _SAMPLED_PIXELS:
        return flat
    return flat[np.random.default_rng(0).integers(len(flat), size=_SAMPLED_PIXELS)]


def estimate_pixel_format(samples: Sequence[np.ndarray]) -> PixelFormat:
    """Return the range and statistics of images, given `sample_pixels` of each.

    A band's range spans the ranges of all images, without each image's extreme 0.1% of values
    and without no-data values.
    """
    sample_type, band_count = get_sample_type(samples[0].dtype), max(s.shape[2] for s in samples)
    samples = [np.broadcast_to(sample, (len(sample), 1, band_count)) for sample in samples]
    low, high = np.zeros(band_count), np.full(band_count, 255.0)
    if sample_type != "uint8":
        ranges = np.array([_compute_percentiles(item, _RANGE_PERCENTILES) for item in samples])
        low = np.nan_to_num(np.fmin.reduce(ranges[:, 0]))
        high = np.fmax.reduce(ranges[:, 1])
        high = np.where(high > low, high, low + np.maximum(np.abs(low), 1))
    pixel_format = PixelFormat(sample_type, tuple(zip(low.tolist(), high.tolist(), strict=True)))
    values = pixel_format.convert(np.concatenate(samples))[:, 0].astype(np.float64)
    mean, std = values.mean(axis=0).round(3), values.std(axis=0).clip(min=1).round(3)
    return dataclasses.replace(pixel_format, mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def to_rgb_view(pixels: np.ndarray) -> np.ndarray:
    """Return `(H, W, 3)` uint8 for display: the first three bands, stretched unless 8-bit."""
    if pixels.shape[2] != 3:
        pixels = pixels[..., [0, min(1, pixels.shape[2] - 1), min(2, pixels.shape[2] - 1)]]
    if pixels.dtype != np.uint8:
        percentiles = _compute_percentiles(sample_pixels(pixels), _VIEW_PERCENTILES)
        low, high = percentiles.astype(np.float32)
        with np.errstate(all="ignore"):
            scaled = (pixels.astype(np.float32) - low) * (255 / np.where(high > low, high - low, 1))
        pixels = np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8)
    return np.ascontiguousarray(pixels)


def _compute_percentiles(sample: np.ndarray, percentiles: tuple[float, float]) -> np.ndarray:
    """Return `(2, C)` percentiles of each band's valid values, or NaN if it has none."""
    values = sample[:, 0].T.astype(np.float64)
    bands = (band[np.isfinite(band) & ~_is_no_data(band)] for band in values)
    return np.array([np.percentile(b, percentiles) if len(b) else [np.nan] * 2 for b in bands]).T
