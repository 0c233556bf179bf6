import io

import numpy as np
import pycocotools.mask
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from swin_det.data import SplitSource, open_dataset, read_annotations
from swin_det.errors import DatasetError
from tests.data.formats.writers import encode_png, get_objects, write_files

IDS = np.zeros((48, 64), np.uint8)
IDS[2:12, 3:23], IDS[12:40, 10:64] = 1, 7
OBJECTS = [("object", [3, 2, 20, 10]), ("object", [10, 12, 54, 28])]


def encode_tiff(pixels):
    tifffile.imwrite(buffer := io.BytesIO(), pixels)
    return buffer.getvalue()


def encode_palette_png(ids):
    image = Image.fromarray(ids).convert("P")
    image.putpalette([255, 255, 255] + [9, 9, 9] * 255)
    return encode_png(image)


def write_masks(root, content, image="{}/a.png", mask="{}/a_masks.png"):
    files = {image.format(split): None for split in ("train", "val")}
    return write_files(root, files | {mask.format(split): content for split in ("train", "val")})


@pytest.mark.parametrize(
    ("image", "mask", "content"),
    [
        ("{}/a.png", "{}/a_masks.png", encode_png(IDS)),
        ("{}/a_img.png", "{}/a_masks.png", encode_png(IDS * np.uint16(1000))),
        ("{}/a.tif", "{}/a_cp_masks.png", encode_palette_png(IDS)),
        ("{}/images/a.tif", "{}/masks/a.tif", encode_tiff(IDS * np.int32(100_000))),
        ("images/{}/a.png", "labels/{}/a.tif", encode_tiff(IDS.astype(np.float32))),
        (
            "{}/images/a.png",
            "{}/masks/a_mask.png",
            encode_png(IDS[..., None] * np.uint8([0, 9, 3])),
        ),
    ],
    ids=["uint8", "uint16", "palette", "int32", "float", "colors"],
)
def test_layouts_and_pixel_types(image, mask, content, tmp_path):
    dataset = open_dataset(write_masks(tmp_path, content, image, mask))
    assert [list(get_objects(split).values()) for split in dataset.splits.values()] == [
        [OBJECTS]
    ] * 2
    assert not dataset.problems


def test_binary_masks_are_fatal(tmp_path):
    binary = np.zeros((48, 64), np.uint8)
    binary[2:12, 2:12] = binary[20:30, 20:30] = 255
    with pytest.raises(DatasetError, match="binary or class masks"):
        open_dataset(write_masks(tmp_path, encode_png(binary)), skip_bad=True).require_usable()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_png(IDS[:40]), "record 64×40"),
        (encode_tiff(IDS / 2), "integer ids"),
        (encode_tiff(np.stack([IDS, IDS])), "2 pages"),
    ],
    ids=["size", "fractions", "pages"],
)
def test_invalid_mask_blocks(content, message, tmp_path):
    with pytest.raises(DatasetError, match=message):
        open_dataset(write_masks(tmp_path, content)).require_usable()


@given(
    arrays(np.uint16, st.tuples(st.integers(1, 9), st.integers(1, 9)), elements=st.integers(0, 4))
)
def test_each_id_is_one_mask(tmp_path_factory, ids):
    root = write_masks(tmp_path_factory.mktemp("masks"), encode_png(ids))
    annotations = read_annotations(SplitSource(root, root, None, "masks", "train"))
    masks = annotations.to_instances(annotations.instances, *ids.shape[::-1]).masks
    expected = [ids == value for value in np.unique(ids[ids > 0])]
    np.testing.assert_array_equal(list(map(pycocotools.mask.decode, masks)), expected)


def test_value_with_separate_regions_warns_and_in_every_mask_is_fatal(tmp_path):
    classes = IDS.copy()
    classes[42:47, :9] = 1
    dataset = open_dataset(write_masks(tmp_path, encode_png(classes)))
    dataset.require_usable()
    assert dataset.problems[0].subjects == ("1 in 'train/a_masks.png'",)
    for stem in "bc":
        files = {f"train/{stem}.png": None, f"train/{stem}_masks.png": encode_png(classes)}
        write_files(tmp_path, files)
    with pytest.raises(DatasetError, match="binary or class masks"):
        open_dataset(tmp_path).require_usable()


def test_white_background_is_not_an_object(tmp_path):
    ids = np.where(IDS == 0, np.uint8(255), IDS)
    dataset = open_dataset(write_masks(tmp_path / "a", encode_png(ids)))
    assert get_objects(dataset.splits["train"]) == {"a.png": OBJECTS} and not dataset.problems
    inverted = np.where(IDS == 1, np.uint8(0), np.uint8(255))
    with pytest.raises(DatasetError, match="either could be the background"):
        open_dataset(write_masks(tmp_path / "b", encode_png(inverted))).require_usable()
