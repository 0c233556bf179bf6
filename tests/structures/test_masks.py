import json

import numpy as np
import pycocotools.mask
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from swin_det.structures.masks import RLEMasks

MASK_ARRAYS = arrays(bool, st.tuples(st.integers(0, 4), st.integers(1, 9), st.integers(1, 9)))


def to_rle_masks(dense):
    return RLEMasks.from_dense(dense, *dense.shape[1:])


def encode_with_pycocotools(dense):
    return [pycocotools.mask.encode(np.asfortranarray(mask, np.uint8)) for mask in dense]


@given(MASK_ARRAYS)
def test_pixels_areas_and_boxes_round_trip(dense):
    masks = to_rle_masks(dense)
    np.testing.assert_array_equal(masks.to_dense(), dense)
    np.testing.assert_array_equal(masks.areas, dense.sum((1, 2)))
    for box, mask in zip(masks.boxes, dense, strict=True):
        y, x = mask.nonzero()
        assert box.tolist() == (
            [x.min(), y.min(), x.max() + 1, y.max() + 1] if mask.any() else [0] * 4
        )


@given(MASK_ARRAYS)
def test_encoding_matches_pycocotools(dense):
    expected = encode_with_pycocotools(dense)
    assert [rle["counts"].encode() for rle in to_rle_masks(dense).to_rles()] == [
        rle["counts"] for rle in expected
    ]
    np.testing.assert_array_equal(RLEMasks.from_rles(expected, *dense.shape[1:]).to_dense(), dense)


def test_real_polygons_and_crowds_round_trip(real_data):
    content = json.loads((real_data / "coco_eval/instances_val2014_100.json").read_text())
    sizes = {image["id"]: (image["height"], image["width"]) for image in content["images"]}
    crowds = [annotation for annotation in content["annotations"] if annotation["iscrowd"]]
    assert crowds
    for annotation in content["annotations"][:100] + crowds:
        size, segmentation = sizes[annotation["image_id"]], annotation["segmentation"]
        rle = pycocotools.mask.frPyObjects(segmentation, *size)
        rle = rle if annotation["iscrowd"] else pycocotools.mask.merge(rle)
        masks = RLEMasks.from_rles([segmentation if annotation["iscrowd"] else rle], *size)
        np.testing.assert_array_equal(masks.to_dense()[0], pycocotools.mask.decode(rle))
        assert masks.to_rles()[0]["counts"].encode() == rle["counts"]


@pytest.mark.parametrize(
    "index", [1, -1, slice(1, None), slice(0), [], [2, 0, 2], np.array([True, False, True])]
)
def test_indexing_matches_numpy(index):
    dense = np.random.default_rng(0).random((3, 5, 6)) > 0.5
    np.testing.assert_array_equal(
        to_rle_masks(dense)[index].to_dense(), dense[index].reshape(-1, 5, 6)
    )


@given(
    MASK_ARRAYS,
    st.lists(st.integers(-2, 11), min_size=1),
    st.lists(st.integers(-2, 11), min_size=1),
)
def test_resample_matches_zero_padded_indexing(dense, rows, columns):
    rows, columns = np.sort(rows), np.array(columns)
    expected = np.pad(dense, ((0, 0), (2, 12), (2, 12)))[:, rows + 2][:, :, columns + 2]
    np.testing.assert_array_equal(
        to_rle_masks(dense).resample(rows, columns).runs, to_rle_masks(expected).runs
    )


@given(MASK_ARRAYS)
def test_flip_and_cat(dense):
    joined = RLEMasks.cat([to_rle_masks(dense), to_rle_masks(dense).flip_vertical()])
    np.testing.assert_array_equal(joined.to_dense(), np.concatenate([dense, dense[:, ::-1]]))


def test_offsets_above_int32_do_not_overflow():
    side = 60_000
    rle = {"counts": [side * side - 7, 4, 3]}
    masks = RLEMasks.from_rles([rle], side, side)
    assert masks.boxes.tolist() == [[side - 1, side - 7, side, side - 3]]
    assert masks.patch(0)[0].shape == (4, 1)
