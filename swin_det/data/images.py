"""Decoding images, and orienting them to match their annotations."""

import io
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from swin_det.data.image_headers import (
    JPEG_SIGNATURE,
    header_has_size,
    is_16_bit_png,
    parse_size_without_exif,
    read_header_if_complete,
)
from swin_det.data.pixels import get_sample_type, to_rgb_view
from swin_det.data.tiff import TIFF_SIGNATURES, TiffImage
from swin_det.data.validation import MAX_PIXELS, check_size_limits
from swin_det.errors import DatasetError

IMAGE_SUFFIXES = frozenset(
    {".jfif", ".jpe", ".jpeg", ".jpg"}
    | {".avif", ".bmp", ".gif", ".heic", ".heif", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)

ImageSource = str | os.PathLike[str] | Image.Image
Size = tuple[int, int]  # width, height

# An EXIF orientation maps stored to upright pixels by a transposition, followed by flips.
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
X_FLIPPED_ORIENTATIONS = (2, 3, 6, 7)
Y_FLIPPED_ORIENTATIONS = (3, 4, 7, 8)

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_STRIP_PIXELS = 2**19  # Converting a whole image to an array makes three temporary copies.
_pixel_limit_lock = threading.Lock()


class ImageSizeError(DatasetError):
    """An image whose size differs from the size that its annotations record."""


class IgnoreExifPath(str):
    """The path of an image whose annotation tool ignored EXIF orientation.

    The recorded size cannot show that for a 180° rotation or a square image. The flag travels in
    the path because that is all that every pipeline passes on to metrics and visualization.
    """


class ImageInfo(NamedTuple):
    """An image's upright size, its `PixelFormat.sample_type` and its band count."""

    size: Size
    sample_type: str = "uint8"
    band_count: int = 3


def read_pixels(source: ImageSource, size: Size | None = None) -> tuple[np.ndarray, int]:
    """Read an image in its stored depth, with its EXIF orientation applied and without alpha.

    Args:
        source: A path or a PIL image.
        size: The width and height that the annotations record. If only the stored pixels have this
            size, the annotation tool ignored the orientation, and it is not applied.

    Returns:
        `(H, W, bands)` pixels, with colors in RGB order, and the applied orientation (1 for none).
    """
    with _open_image(source) as image:
        _require_single_page(image)
        pixels = image.read_page(0)
        orientation = _select_orientation(image, source, size)
    return _apply_orientation(pixels, orientation), orientation


def read_image(source: ImageSource, size: Size | None = None) -> np.ndarray:
    """Read an image as `(H, W, 3)` uint8 RGB for display. The arguments are `read_pixels`'s."""
    return to_rgb_view(read_pixels(source, size)[0])


def count_pages(path: str | os.PathLike[str]) -> int:
    """Return the number of images in a file. Planes that are declared as bands count as one."""
    with _open_image(path) as image:
        return len(image)


def iter_pages(path: str | os.PathLike[str]) -> Iterator[tuple[np.ndarray, int]]:
    """Yield what `read_pixels` returns, for each page of a file."""
    with _open_image(path) as image:
        for page in range(len(image)):
            pixels, orientation = image.read_page(page), _get_orientation(image, page)
            yield _apply_orientation(pixels, orientation), orientation


def read_image_size(path: str) -> Size:
    """Return the upright width and height, from the header."""
    with suppress(OSError):  # It is reported below.
        if (header := read_header_if_complete(path)) and (size := parse_size_without_exif(header)):
            check_size_limits(*size, path)
            return size
    with _open_image(path) as image:
        width, height = image.get_size(0)
        is_transposed = _get_orientation(image) in TRANSPOSED_ORIENTATIONS
        return (height, width) if is_transposed else (width, height)


def read_label_image(path: str) -> np.ndarray:
    """Read an image of ids as `(H, W)` integers: gray values, palette indices or packed colors."""
    with _open_image(path) as image:
        _require_single_page(image)
        pixels = _apply_orientation(image.read_raw_page(0), _get_orientation(image))
    if pixels.shape[2] == 3 and pixels.dtype == np.uint8:
        return pixels @ np.array([2**16, 2**8, 1], np.int32)
    if pixels.shape[2] != 1 or (pixels.dtype.kind == "f" and (pixels % 1 != 0).any()):
        raise DatasetError(f"{path} must have one band of integer ids, or 8-bit RGB colors.")
    return pixels[..., 0].astype(np.int64)


def verify_image(path: str, size: Size | None, decode: bool = True) -> ImageInfo:
    """Describe what `read_pixels` would return, or raise its error, at a lower cost.

    Without `decode`, an 8-bit JPEG or PNG file is checked only for its header and its end marker.
    """
    header = None if decode else read_header_if_complete(path)
    if header and size and header_has_size(header, *size):
        return ImageInfo(size)
    with _open_image(path) as image:
        _require_single_page(image)
        (width, height), sample_type, band_count = image.get_size(0), "uint8", 3
        if isinstance(image, TiffImage) or not image.is_8_bit:
            pixels = image.read_page(0)
            sample_type, band_count = get_sample_type(pixels.dtype), pixels.shape[2]
        elif not header:
            image.verify_pixels()
        if _select_orientation(image, path, size) in TRANSPOSED_ORIENTATIONS:
            width, height = height, width
        return ImageInfo((width, height), sample_type, band_count)


def is_orientation_applied(path: str, size: Size) -> bool | None:
    """Return whether the tool that recorded `size` applied EXIF orientation; None if unknown."""
    with _open_image(path) as image:
        if _get_orientation(image) not in TRANSPOSED_ORIENTATIONS or size[0] == size[1]:
            return None
        return {image.get_size(0): False, image.get_size(0)[::-1]: True}.get(size)


class _PillowImage:
    """A PIL image with the interface of `TiffImage`. An animation is read as its current frame."""

    def __init__(self, image: Image.Image, png_file: IO[bytes] | None = None) -> None:
        """`png_file` is given for a 16-bit PNG file, whose colors Pillow reduces to 8 bits."""
        if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
            raise DatasetError(
                "the image's file was closed before its pixels were read. Pass the path, or call "
                "load() inside the `with` block."
            )
        self._image, self._size, self._png_file = image, image.size, png_file
        self.is_8_bit = png_file is None and not image.mode.startswith(("I", "F"))

    def __len__(self) -> int:
        return 1

    def get_size(self, page: int) -> Size:
        return self._size

    def get_orientation(self, page: int) -> Any:
        # Image.getexif would fall back to XMP, which OpenCV and browsers ignore.
        exif = Image.Exif()
        try:
            exif.load(self._image.info.get("exif", b""))
            return exif.get(ExifTags.Base.Orientation, 1)
        except (SyntaxError, ValueError, TypeError, IndexError, OSError, struct.error):
            return 1

    def verify_pixels(self) -> None:
        self._image.draft(None, (1, 1))  # A JPEG is then decoded in full, at 1/8 scale.
        self._image.load()

    def read_raw_page(self, page: int) -> np.ndarray:
        if self._image.format in ("JPEG", "MPO"):
            raise ValueError("JPEG compression alters ids. Save masks as PNG or TIFF")
        if len(self._image.getbands()) > 1:
            return self.read_page(page)
        return np.array(self._image)[..., None]

    def read_page(self, page: int) -> np.ndarray:
        image = self._image
        if image.mode.startswith(("I", "F")):
            pixels = np.asarray(image)
            return pixels.astype(pixels.dtype.newbyteorder("="))[..., None]
        if self._png_file:
            from imagecodecs import png_decode

            self._png_file.seek(0)
            pixels = png_decode(self._png_file.read())
            return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
        if image.mode == "P":
            image = image.convert("RGBA")  # Converting a transparent palette to RGB warns.
        pixels = np.empty((image.height, image.width, 3), np.uint8)
        row_count = max(1, _STRIP_PIXELS // max(image.width, 1))
        for top in range(0, image.height, row_count):
            strip = image.crop((0, top, image.width, min(top + row_count, image.height)))
            pixels[top : top + row_count] = strip if strip.mode == "RGB" else strip.convert("RGB")
        return pixels


@contextmanager
def _open_image(source: ImageSource) -> Iterator[TiffImage | _PillowImage]:
    """Open an image by its content. Decoding errors in the body become a `DatasetError`."""
    name = _get_name(source)
    try:
        if isinstance(source, Image.Image):
            check_size_limits(*source.size, name)
            yield _PillowImage(source)
            return
        with open(source, "rb") as file:
            image = _open_file(file, file.peek(32))
            for page in range(len(image)):
                check_size_limits(*image.get_size(page), name)
            yield image
    except UnidentifiedImageError:
        raise DatasetError(f"{name} is not an image in a known format.") from None
    # Codecs report corrupt data with all of these types.
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error) as error:
        raise DatasetError(f"{name}: {getattr(error, 'strerror', None) or error}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DatasetError(f"{name} is above the limit of {MAX_PIXELS:,} pixels.") from None


def _open_file(file: IO[bytes], header: bytes) -> TiffImage | _PillowImage:
    if header.startswith(TIFF_SIGNATURES):
        return TiffImage(file)
    if header[4:8] == b"ftyp" and header[8:12] in _HEIC_BRANDS:
        try:
            from pillow_heif.as_plugin import HeifImageFile
        except ImportError:
            raise ValueError("reading HEIC needs an extra: pip install 'swin-det[heic]'") from None
        return _PillowImage(HeifImageFile(file))
    return _PillowImage(_open_with_pillow(file), file if is_16_bit_png(header) else None)


def _open_with_pillow(file: IO[bytes]) -> Image.Image:
    """Parse the header without Pillow's pixel limit, which `check_size_limits` replaces.

    The limit is global and belongs to the host program, so it is restored before returning.
    """
    with _pixel_limit_lock:
        pixel_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(file)
        except UnidentifiedImageError:
            return _open_jpeg_without_exif(file)
        finally:
            Image.MAX_IMAGE_PIXELS = pixel_limit


def _open_jpeg_without_exif(file: IO[bytes]) -> Image.Image:
    """Open a JPEG file that Pillow rejects because it cannot parse the EXIF resolution tag."""
    file.seek(0)
    if file.read(2) != JPEG_SIGNATURE:
        raise UnidentifiedImageError
    header, marker, remainder = file.read().partition(b"Exif\0\0")
    image = Image.open(io.BytesIO(JPEG_SIGNATURE + header + bytes(len(marker)) + remainder))
    image.info["exif"] = marker + remainder[: 2**16]
    return image


def _get_name(source: ImageSource) -> str:
    return "the image" if isinstance(source, Image.Image) else os.fspath(source)


def _get_orientation(image: TiffImage | _PillowImage, page: int = 0) -> int:
    orientation = image.get_orientation(page)
    return int(orientation) if orientation in range(1, 9) else 1


def _select_orientation(
    image: TiffImage | _PillowImage, source: ImageSource, size: Size | None
) -> int:
    """Return the orientation to apply so that the image has the annotated `size`."""
    orientation, stored_size = _get_orientation(image), image.get_size(0)
    upright_size = stored_size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else stored_size
    if isinstance(source, IgnoreExifPath) and tuple(size or stored_size) == stored_size:
        return 1
    if size is None or tuple(size) == upright_size:
        return orientation
    if tuple(size) == stored_size:
        return 1
    raise ImageSizeError(
        f"{_get_name(source)} is {upright_size[0]}×{upright_size[1]}, but its annotations record "
        f"{size[0]}×{size[1]}."
    )


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    if orientation in X_FLIPPED_ORIENTATIONS:
        pixels = pixels[:, ::-1]
    if orientation in Y_FLIPPED_ORIENTATIONS:
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _require_single_page(image: TiffImage | _PillowImage) -> None:
    if len(image) > 1:
        raise ValueError(
            f"it has {len(image):,} pages. Save each page as a file, or, if they are bands, save "
            "them as channels: tifffile.imwrite(path, array, metadata={'axes': 'CYX'})"
        )
