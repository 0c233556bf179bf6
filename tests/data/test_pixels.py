"""Pixels of any depth and band count are read whole, and scaled by the training data's range."""

import json
import sys

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from swin_det.data import PixelFormat, open_dataset, read_image
from swin_det.data.images import count_pages, iter_pages, read_pixels, verify_image
from swin_det.data.pixels import estimate_pixel_format, sample_pixels
from swin_det.errors import ConfigError, DatasetError
from tests.data.helpers import HEIGHT, WIDTH, generate_pixels, run_command, write_dataset

BANDS = np.random.default_rng(0).integers(0, 4096, (HEIGHT, WIDTH, 5), np.uint16)
PLANES = BANDS.transpose(2, 0, 1)


def rewrite_images(root, convert, pattern="*"):
    """Replace images with TIFF content. The reader does not depend on the suffix."""
    for path in root.glob(f"images/{pattern}"):
        pixels = convert(generate_pixels(path.name))
        tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig")
    return root


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (BANDS, {}),
        (BANDS, dict(photometric="minisblack", planarconfig="contig", compression="lzw")),
        (BANDS, dict(photometric="rgb", extrasamples=["unspecified"] * 2, byteorder=">")),
        (PLANES, dict(photometric="minisblack", planarconfig="separate", tile=(16, 16))),
        (PLANES, dict(metadata=dict(axes="CYX"))),
        (PLANES, dict(imagej=True, metadata=dict(axes="CYX"))),
        (PLANES, dict(ome=True, metadata=dict(axes="CYX"))),
    ],
    ids=["default", "contiguous", "extra samples", "planar", "axes", "imagej", "ome"],
)
def test_tiff_bands_are_read_in_any_layout(array, options, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", array, **options)
    np.testing.assert_array_equal(read_pixels(path)[0], BANDS)
    assert verify_image(str(path), None) == ((WIDTH, HEIGHT), "int", 5)


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_16_bit_png_keeps_its_low_bits_and_drops_alpha(channel_count, decode, tmp_path):
    cv2.imwrite(path := str(tmp_path / "a.png"), BANDS[..., :channel_count])
    expected = BANDS[..., : min(channel_count, 3)][..., ::-1]
    np.testing.assert_array_equal(read_pixels(path)[0], expected)
    assert verify_image(path, (WIDTH, HEIGHT), decode)[1:] == ("int", expected.shape[2])


def test_tiff_alpha_is_dropped_unless_it_looks_like_data(tmp_path):
    pixels = BANDS[..., :4].copy()
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, photometric="rgb")
    with pytest.raises(DatasetError, match="marked as alpha but varies like a band"):
        read_pixels(path)
    pixels[..., 3] = np.where(pixels[..., 3] > 500, 2**16 - 1, 0)
    tifffile.imwrite(path, pixels, photometric="rgb")
    np.testing.assert_array_equal(read_pixels(path)[0], pixels[..., :3])


def test_gdal_nodata_is_nan(tmp_path):
    pixels = np.float32([[1, -9999], [2, 3]])
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, extratags=[(42113, "s", 0, "-9999")])
    np.testing.assert_array_equal(read_pixels(path)[0][..., 0], [[1, np.nan], [2, 3]])


def test_pages_are_read_one_by_one_and_block_a_dataset(tmp_path):
    stack = np.stack([PLANES[:2], PLANES[2:4], PLANES[1:3]])
    path = write_dataset(tmp_path) / "images/train2.png"
    tifffile.imwrite(path, stack, imagej=True, metadata=dict(axes="ZCYX"))
    assert count_pages(path) == 3
    np.testing.assert_array_equal(
        [page for page, _ in iter_pages(path)], stack.transpose(0, 2, 3, 1)
    )
    with pytest.raises(DatasetError, match=r"train2\.png: it has 3 pages"):
        open_dataset(tmp_path).require_usable()


def test_too_many_bands_are_refused(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.zeros((129, 20, 20)), metadata=dict(axes="CYX"))
    with pytest.raises(DatasetError, match="129 bands, above the limit of 128"):
        read_pixels(path)


def test_heic_is_read_upright_or_names_the_extra(tmp_path, monkeypatch):
    pillow_heif = pytest.importorskip("pillow_heif")
    pixels = cv2.resize(generate_pixels("a")[:3, :4], (128, 96), interpolation=cv2.INTER_LINEAR)
    exif = Image.Exif()
    exif[274] = 6
    path = tmp_path / "a.heic"
    pillow_heif.encode("RGB", (128, 96), pixels.tobytes(), path, exif=exif.tobytes(), quality=95)
    assert np.abs(read_image(path) - np.rot90(pixels, -1).astype(int)).mean() < 3
    assert verify_image(str(path), None).size == (96, 128)
    monkeypatch.setitem(sys.modules, "pillow_heif.as_plugin", None)
    with pytest.raises(DatasetError, match=r"swin-det\[heic\]"):
        read_image(path)


@given(
    scale=st.floats(1e-3, 1e3),
    offset=st.floats(-10, 10),
    band_count=st.sampled_from([1, 2, 3, 5]),
)
def test_normalized_input_does_not_depend_on_the_unit(scale, offset, band_count):
    results = []
    for pixels in (BANDS, ((BANDS + 1000 * offset) * scale).astype(np.float32)):
        pixel_format = estimate_pixel_format([sample_pixels(pixels[..., :band_count])])
        assert (
            PixelFormat.from_config(json.loads(json.dumps(pixel_format.to_config())))
            == pixel_format
        )
        converted = pixel_format.convert(pixels[..., :band_count])
        results.append((converted - pixel_format.mean) / pixel_format.std)
    np.testing.assert_allclose(*results, atol=1e-3)
    assert results[0].shape[2] == (3 if band_count == 1 else band_count)
    np.testing.assert_allclose(results[0].mean((0, 1)), 0, atol=1e-3)
    np.testing.assert_allclose(results[0].std((0, 1)), 1, atol=1e-3)


def test_constant_and_non_finite_bands_give_finite_input():
    pixels = BANDS.astype(np.float32)
    pixels[..., 0], pixels[..., 1], pixels[0, :3, 2] = 7, np.nan, [np.inf, -np.inf, np.nan]
    pixel_format = estimate_pixel_format([sample_pixels(pixels)])
    assert np.isfinite((pixel_format.convert(pixels) - pixel_format.mean) / pixel_format.std).all()


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (BANDS[..., :3], "values up to 4,095.*16-bit range"),
        (BANDS.astype(np.uint8), "5 8-bit bands, and the model takes 3 8-bit bands"),
        (BANDS[..., :3] / 4096, "3 floating-point bands"),
    ],
    ids=["12 bits", "5 bands", "float"],
)
def test_rgb8_format_refuses_what_it_would_damage(pixels, message):
    with pytest.raises(DatasetError, match=message):
        PixelFormat().convert(pixels)


def test_non_strict_format_keeps_the_scaling_of_format_1():
    np.testing.assert_array_equal(PixelFormat(strict=False).convert(BANDS), BANDS[..., :3] >> 8)


@pytest.mark.parametrize(
    "config", [dict(value_range=[[1, 1]]), dict(value_range="ab"), dict(depth=1), [1]]
)
def test_invalid_config_is_refused(config):
    with pytest.raises(ConfigError, match="pixel_format needs"):
        PixelFormat.from_config(config)


def test_view_of_12_bit_data_spans_the_display_range(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS)
    assert np.abs(read_image(path) - BANDS[..., :3] / 16).max() < 4


def test_check_reports_the_pixel_format_and_images_that_differ(tmp_path):
    rewrite_images(
        write_dataset(tmp_path), lambda rgb: np.dstack([rgb, rgb[..., :2]]) * np.uint16(16)
    )
    Image.fromarray(generate_pixels("x")).save(tmp_path / "images/val2.png")
    status, out, _ = run_command("check", tmp_path, "--json")
    summary = json.loads(out)
    assert status == 1 and "val2.png has 3 8-bit bands" in summary["blocking"][0]
    assert summary["pixel_format"]["value_range"] == [[0, 4080]] * 5
    assert open_dataset(tmp_path, skip_bad=True).splits["val"].source.exclude_images == (
        "val2.png",
    )


@pytest.mark.parametrize(("factor", "problem_count"), [(257, 0), (16, 1)])
def test_16_bit_image_among_8_bit_ones_must_span_its_range(factor, problem_count, tmp_path):
    rewrite_images(write_dataset(tmp_path), lambda rgb: rgb * np.uint16(factor), "train1.png")
    dataset = open_dataset(tmp_path)
    assert (dataset.pixel_format, len(dataset.problems)) == (PixelFormat(), problem_count)


@pytest.mark.parametrize(
    ("dtype", "value", "is_tagged"),
    [
        ("f4", -3.4e38, False),
        ("f4", np.finfo("f4").max, False),
        ("f8", np.finfo("f8").min, False),
        ("f4", -9999, False),
        ("i2", -32768, False),
        ("u2", 65535, True),
        ("i2", 32767, True),
    ],
)
def test_no_data_does_not_set_the_range(dtype, value, is_tagged, tmp_path):
    stored = (BANDS[..., 0] + 1000).astype(dtype)
    stored[:30] = value
    tags = [(42113, "s", 0, str(value))] if is_tagged else []
    tifffile.imwrite(path := tmp_path / "a.tif", stored, extratags=tags)
    pixels = read_pixels(path)[0]
    pixel_format = estimate_pixel_format([sample_pixels(pixels)])
    np.testing.assert_allclose(pixel_format.value_range, [(1000, 5095)], atol=30)
    converted = pixel_format.convert(pixels)
    assert not converted[:30].any()
    pixel_format.require_within_range(converted, "a.tif")


@pytest.mark.parametrize("high", [255, 4095])
def test_normalized_floats_are_refused_and_dark_images_are_not(high):
    pixel_format, band = PixelFormat("float", ((3, high),)), BANDS[..., :1].astype(np.float32)
    with pytest.raises(DatasetError, match="only values between -1 and 1"):
        pixel_format.require_within_range(pixel_format.convert(band / 4095), "a")
    for dark in (band * 0, band % 2, band / 500):
        pixel_format.require_within_range(pixel_format.convert(dark), "a")


def test_error_describes_a_gray_file_as_one_band(tmp_path):
    Image.fromarray(generate_pixels("a")[..., 0]).save(path := tmp_path / "a.png")
    with pytest.raises(DatasetError, match="has 1 8-bit band,"):
        PixelFormat("int", ((0, 4095),)).convert(read_pixels(path)[0])
