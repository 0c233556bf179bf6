"""Reading TIFF files of any depth, band count and page count, with tifffile."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from swin_det.data.pixels import MAX_BANDS

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
MAX_SERIES_BYTES = 256 * 2**30
MAX_PAGE_BYTES = 8 * 2**30
MAX_PAGES = 1_000_000

_BAND_AXES = "CS"  # tifffile's codes for channels and samples
_MAX_TRAILING_BANDS = 16
_ALPHA_SAMPLE_TYPES = (1, 2)  # associated and unassociated


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise `ValueError` for a corrupt tag, on which tifffile fails with other types too."""
    try:
        yield
    except (TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise ValueError(f"the TIFF file is corrupt ({error})") from None


class TiffImage:
    """An open TIFF file, as a sequence of pages that each have one or more bands.

    Planes that ImageJ, OME or tifffile metadata declares as channels are the bands of one page.
    Thumbnails, pyramid levels and transparency masks are not pages.
    """

    @_translate_errors()
    def __init__(self, file: Any) -> None:
        import tifffile

        all_series = tifffile.TiffFile(file).series
        if not all_series:
            raise ValueError("the TIFF file is truncated or has no pages")
        self._series = [
            series
            for series in all_series
            if not (series.keyframe.is_reduced or series.keyframe.is_mask)
        ] or all_series[:1]
        for series in self._series:
            _check_limits(series)
        self._pages = [
            (series, index) for series in self._series for index in range(_count_pages(series))
        ]
        self._decoded: tuple[Any, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self._pages)

    def get_size(self, page: int) -> tuple[int, int]:
        """Return the stored width and height of a page."""
        series = self._pages[page][0]
        axes = _get_axes(series)
        return series.shape[axes.index("X")], series.shape[axes.index("Y")]

    def get_orientation(self, page: int) -> Any:
        """Return the value of a page's Orientation tag."""
        return self._pages[page][0].keyframe.tags.valueof("Orientation", 1)

    @_translate_errors()
    def read_page(self, page: int) -> np.ndarray:
        """Return a page as `(H, W, C)` in its stored dtype, with colors as RGB and no alpha."""
        return _convert_photometric(self.read_raw_page(page), self._pages[page][0].keyframe)

    @_translate_errors()
    def read_raw_page(self, page: int) -> np.ndarray:
        """Return a page's stored samples as `(H, W, C)`."""
        series, index = self._pages[page]
        if self._decoded is None or self._decoded[0] is not series:
            self._decoded = series, _read_series(series)
        return self._decoded[1][index]


def _get_axes(series: Any) -> str:
    axes, shape = series.axes, series.shape
    # By default, tifffile writes an (H, W, C) array with a few bands as H pages of (W, C).
    if axes == "QYX" and shape[2] <= _MAX_TRAILING_BANDS < min(shape[:2]):
        return "YXS"
    return axes


def _count_pages(series: Any) -> int:
    sizes = zip(_get_axes(series), series.shape, strict=True)
    return math.prod(size for axis, size in sizes if axis not in f"YX{_BAND_AXES}")


def _check_limits(series: Any) -> None:
    axes, page_count = _get_axes(series), _count_pages(series)
    if not series.size or not {"X", "Y"} <= set(axes) or series.dtype.kind not in "biuf":
        raise ValueError("it has no two-dimensional image of real numbers")
    plane_size = series.shape[axes.index("X")] * series.shape[axes.index("Y")]
    for unit, count, limit in (
        ("pages", page_count, MAX_PAGES),
        ("bands", series.size // (page_count * plane_size), MAX_BANDS),
        ("bytes per page", series.nbytes // page_count, MAX_PAGE_BYTES),
        ("bytes", series.nbytes, MAX_SERIES_BYTES),
    ):
        if count > limit:
            raise ValueError(f"it has {count:,} {unit}, above the limit of {limit:,}")


def _read_series(series: Any) -> np.ndarray:
    """Return a series as `(pages, H, W, C)`."""
    axes = _get_axes(series)
    band_axes = [index for index, axis in enumerate(axes) if axis in _BAND_AXES]
    band_count = math.prod(series.shape[index] for index in band_axes)
    # A stack is decoded to a temporary file, so that memory does not grow with its length.
    pixels = series.asarray(out="memmap" if _count_pages(series) > 1 else None)
    trailing_axes = [axes.index("Y"), axes.index("X"), *band_axes]
    pixels = np.moveaxis(pixels.reshape(series.shape), trailing_axes, range(-len(trailing_axes), 0))
    height, width = (series.shape[index] for index in trailing_axes[:2])
    return pixels.reshape(-1, height, width, band_count)


def _check_alpha(alpha: np.ndarray) -> None:
    """tifffile and GDAL mark the fourth band as alpha by default, also where it is data."""
    if np.mean((alpha != 0) & (alpha != alpha.max())) > 0.5:
        raise ValueError(
            "its last sample is marked as alpha but varies like a band. Save it as a band, with "
            "tifffile's extrasamples=['unspecified'] or GDAL's ALPHA=UNSPECIFIED, or remove it"
        )


def _replace_no_data(pixels: np.ndarray, tag_value: str) -> None:
    """Set no-data samples to NaN, or for integers to the band's minimum, in place."""
    try:
        # tifffile's own `nodata` is 0 for valid values such as 32767 in int16.
        value = float(str(tag_value).replace(",", "."))
    except ValueError:
        return
    if pixels.dtype.kind == "f":
        with np.errstate(over="ignore"):
            pixels[pixels == pixels.dtype.type(value)] = np.nan
        return
    for band in np.moveaxis(pixels, 2, 0):
        is_no_data = band == value
        band[is_no_data] = 0 if is_no_data.all() else band[~is_no_data].min()


def _convert_photometric(pixels: np.ndarray, header: Any) -> np.ndarray:
    """Drop alpha samples, and convert palette, bilevel, inverted and CMYK pixels."""
    first_extra = header.samplesperpixel - len(header.extrasamples)
    alpha_bands = [
        first_extra + index
        for index, sample_type in enumerate(header.extrasamples)
        if sample_type in _ALPHA_SAMPLE_TYPES
    ]
    if alpha_bands:
        _check_alpha(pixels[::4, ::4, alpha_bands])
        pixels = np.delete(pixels, alpha_bands, axis=2)
    pixels = np.array(pixels, pixels.dtype.newbyteorder("="), order="C")
    photometric = getattr(header.photometric, "name", header.photometric)
    if "GDAL_NODATA" in header.tags and pixels.dtype != np.uint8 and photometric != "PALETTE":
        _replace_no_data(pixels, header.tags.valueof("GDAL_NODATA"))
    if photometric == "PALETTE":
        colormap = header.colormap.T
        return (colormap >> 8 if colormap.max() > 255 else colormap).astype(np.uint8)[
            pixels[..., 0].astype(np.intp)
        ]
    if header.bitspersample in (1, 2, 4):
        pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**header.bitspersample - 1))
    if photometric == "MINISWHITE" and pixels.dtype.kind == "u":
        return ~pixels
    if photometric == "SEPARATED" and pixels.dtype == np.uint8 and pixels.shape[2] == 4:
        return np.array(Image.frombytes("CMYK", pixels.shape[1::-1], pixels.data).convert("RGB"))
    is_decoded_to_rgb = photometric == "YCBCR" and header.compression in (6, 7)  # JPEG
    if photometric not in ("MINISBLACK", "MINISWHITE", "RGB") and not is_decoded_to_rgb:
        raise ValueError(f"its color space is {photometric}. Save it as RGB")
    return pixels
