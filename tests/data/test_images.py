import struct
import warnings
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from swin_det.data import PixelFormat, read_image
from swin_det.data.images import read_image_size, read_pixels, verify_image
from swin_det.errors import DatasetError
from tests.data.helpers import HEIGHT, WIDTH, generate_pixels


def test_jpeg_pixels_match_opencv(real_data):
    for path in sorted(real_data.glob("tiny_coco/val2017/*"))[:10]:
        assert np.array_equal(read_image(path), cv2.imread(str(path))[..., ::-1])


def test_header_sizes_match_pillow(real_data, tmp_path):
    for name, options in (("a.png", {}), ("a.jpg", dict(progressive=True)), ("a.bmp", {})):
        Image.new("RGB", (301, 7)).save(tmp_path / name, **options)
    for path in [*real_data.glob("tiny_coco/val2017/*"), *tmp_path.iterdir()]:
        assert read_image_size(str(path)) == Image.open(path).size


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("1", "png"), ("LA", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "jpg")],
)
def test_color_modes_match_opencv(mode, suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    options = dict(transparency=bytes(range(200))) if mode == "P" else {}
    Image.fromarray(generate_pixels("a")).convert(mode).save(path, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        image = read_image(path)
    assert np.abs(image.astype(int) - cv2.imread(str(path))[..., ::-1]).max() <= 2 * (
        mode == "CMYK"
    )


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_uint16_is_scaled_not_clipped(channels, suffix, tmp_path):
    expected = generate_pixels("a")[..., :channels]
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), expected[..., ::-1].astype(np.uint16) * 257)
    assert (PixelFormat().convert(read_pixels(tmp_path / f"a.{suffix}")[0]) == expected).all()


def save_with_orientation(path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(generate_pixels("a")).save(path, exif=exif)
    return str(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_opencv(orientation, suffix, tmp_path):
    path = save_with_orientation(tmp_path / f"a.{suffix}", orientation)
    oracle = path if suffix == "jpg" else save_with_orientation(tmp_path / "b.png", orientation)
    expected = cv2.imread(oracle)[..., ::-1]
    size = expected.shape[1::-1]
    assert np.array_equal(read_image(path), expected)
    assert np.array_equal(read_image(path, size), expected)
    assert read_image_size(path) == size
    assert verify_image(path, None).size == verify_image(path, size).size == size


def test_exif_is_ignored_if_recorded_size_is_stored_size(tmp_path):
    path = save_with_orientation(tmp_path / "a.png", 6)
    assert np.array_equal(read_image(path, (WIDTH, HEIGHT)), generate_pixels("a"))
    assert verify_image(path, (WIDTH, HEIGHT)).size == (WIDTH, HEIGHT)
    with pytest.raises(DatasetError, match=r"a\.png is 48×64.*record 100×48"):
        read_image(path, (100, HEIGHT))


def test_malformed_exif_tag_is_ignored(tmp_path):
    orientation = struct.pack("<HHIHH", 274, 3, 1, 6, 0)
    ascii_resolution = struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + ascii_resolution + bytes(4)
    Image.fromarray(generate_pixels("a")).save(path := tmp_path / "a.jpg", exif=exif)
    assert np.array_equal(read_image(path), cv2.imread(str(path))[..., ::-1])
    assert verify_image(str(path), None).size == (HEIGHT, WIDTH)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@given(offset=st.integers(0, 39), value=st.integers(0, 255), length=st.integers(1, 40))
def test_corrupt_exif_never_raises(suffix, offset, value, length, tmp_path_factory):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.XResolution: 72})
    content = bytearray(exif.tobytes())
    content[6 + offset] = value
    path = tmp_path_factory.getbasetemp() / f"exif.{suffix}"
    Image.fromarray(generate_pixels("a")).save(path, exif=bytes(content[: 10 + length]))
    assert read_image(path).shape[1::-1] == verify_image(str(path), None).size


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_xmp_orientation_is_ignored_as_in_opencv(suffix, tmp_path):
    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    options = dict(xmp=xmp) if suffix == "jpg" else dict(tiffinfo={700: xmp})
    Image.fromarray(generate_pixels("a")).save(path := tmp_path / f"a.{suffix}", **options)
    assert np.array_equal(read_image(path), cv2.imread(str(path))[..., ::-1])


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "jpeg"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_tiff_color_modes_match_pillow(mode, compression, tmp_path):
    if compression == "jpeg" and mode not in ("L", "RGB"):
        mode = "RGB"
    path = tmp_path / "a.tif"
    Image.fromarray(generate_pixels("a")).convert(mode).save(path, compression=compression)
    assert np.array_equal(read_image(path), Image.open(path).convert("RGB"))


def test_image_of_several_strips_is_read_whole(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (1500, 3000), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.bmp")
    assert (read_image(tmp_path / "a.bmp") == pixels[..., None]).all()


def test_pillow_pixel_limit_is_preserved(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    Image.new("RGB", (64, 64)).save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg").shape == (64, 64, 3)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_pil_image_is_oriented_without_mutation(tmp_path):
    with Image.open(save_with_orientation(tmp_path / "a.png", 6)) as image:
        assert np.array_equal(read_image(image), np.rot90(generate_pixels("a"), -1))
        assert image.size == (WIDTH, HEIGHT)


@pytest.mark.filterwarnings("error")
def test_hundred_megapixel_image_is_accepted(tmp_path):
    Image.new("L", (12_000, 8_500)).save(tmp_path / "a.jpg")
    assert verify_image(str(tmp_path / "a.jpg"), None).size == (12_000, 8_500)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [21_000, 100_000])
def test_oversized_image_is_refused_from_header(side, tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    content = bytearray((tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(DatasetError, match=r"a\.png.*400 megapixels"):
        read_image(tmp_path / "a.png")
