import numpy as np
import pycocotools.mask
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from swin_det.data import open_dataset
from swin_det.data.formats.labelme import MAX_FILE_BYTES
from swin_det.errors import DatasetError
from tests.data.formats.writers import build_shape, format_labelme, get_objects, write_files
from tests.data.helpers import encode_polygons

TRIANGLES = [[2, 2, 20, 2, 2, 20], [30, 30, 40, 30, 30, 40]]


def read_shapes(root, shapes, **options):
    files = {"train/a.png": None, "train/a.json": format_labelme(shapes, **options)}
    files |= {"val/b.png": None, "val/b.json": format_labelme([build_shape("fig", TRIANGLES[0])])}
    return open_dataset(write_files(root, files))


def get_masks(dataset):
    return dataset.splits["train"].get_instances(0, dataset.classes).masks


def test_shapes_with_one_label_and_group_id_are_one_instance(tmp_path):
    shapes = [
        build_shape(label, polygon, group_id=group_id)
        for label, group_id in (("fig", 0), ("date", None))
        for polygon in TRIANGLES
    ]
    shapes.append(build_shape("plum", TRIANGLES[0], group_id=0))
    expected = [TRIANGLES, TRIANGLES[:1], TRIANGLES[1:], TRIANGLES[:1]]
    assert get_masks(read_shapes(tmp_path, shapes)) == list(map(encode_polygons, expected))


def test_rectangle_is_a_box_without_a_mask(tmp_path):
    dataset = read_shapes(tmp_path, [build_shape("fig", [30, 4, 10, 24], "rectangle")], size=(0, 0))
    assert get_objects(dataset.splits["train"]) == {"a.png": [("fig", [10, 4, 20, 20])]}
    assert get_masks(dataset) == [None]


def test_circle_covers_the_pixels_within_its_radius(tmp_path):
    dataset = read_shapes(tmp_path, [build_shape("fig", [30, 20, 39, 32], "circle")])
    y, x = np.mgrid[:48, :64] + 0.5
    expected = np.hypot(x - 30, y - 20) < 15
    assert (
        pycocotools.mask.decode(get_masks(dataset)[0]) != expected
    ).sum() < 0.02 * expected.sum()
    assert get_objects(dataset.splits["train"])["a.png"] == [("fig", [15, 5, 30, 30])]


@given(
    patch=arrays(bool, st.tuples(st.integers(1, 9), st.integers(1, 9))),
    left=st.integers(-9, 64),
    top=st.integers(-9, 48),
)
def test_mask_shape_is_pasted_at_its_corner(patch, left, top, tmp_path_factory):
    points = [left, top, left + patch.shape[1] - 1, top + patch.shape[0] - 1]
    shapes = [
        build_shape("fig", points, "mask", patch, group_id=1),
        build_shape("fig", TRIANGLES[0], group_id=1),
    ]
    canvas = np.pad(pycocotools.mask.decode(encode_polygons(TRIANGLES[:1])), 9)
    canvas[top + 9 :, left + 9 :][: patch.shape[0], : patch.shape[1]] |= patch
    (rle,) = get_masks(read_shapes(tmp_path_factory.mktemp("labelme"), shapes))
    np.testing.assert_array_equal(pycocotools.mask.decode(rle), canvas[9:-9, 9:-9])


@pytest.mark.parametrize(
    ("shape", "message", "blocking"),
    [
        (build_shape("fig", [1, 1], "point"), "points and lines", False),
        (build_shape("fig", [1, 1, 5, 5]), "invalid points", True),
        (build_shape("fig", TRIANGLES[0], "spline"), "invalid points", True),
        (build_shape("fig", [1, 1, 5, 5], "mask") | {"mask": "AAAA"}, "invalid points", True),
        (build_shape(None, TRIANGLES[0]), "no label", True),
    ],
)
def test_unusable_shape_is_reported(shape, message, blocking, tmp_path):
    (problem,) = read_shapes(tmp_path, [build_shape("fig", TRIANGLES[1]), shape]).problems
    assert message in problem.text and "shape 2 in 'train/a.json'" in problem.text
    assert problem.blocking == blocking


def test_image_path_finds_an_image_with_another_name(tmp_path):
    content = format_labelme([build_shape("fig", TRIANGLES[0])], image_path="..\\photos\\x.png")
    dataset = open_dataset(write_files(tmp_path, {"json/a.json": content, "photos/x.png": None}))
    assert list(dataset.splits["train"].annotations.images.names) == ["photos/x.png"]


def test_oversized_file_is_not_read(tmp_path):
    read_shapes(tmp_path, [])
    with open(tmp_path / "train/a.json", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(DatasetError, match="limit of 1 GiB"):
        open_dataset(tmp_path).require_usable()


@pytest.mark.parametrize(
    "shape",
    [
        build_shape("fig", TRIANGLES[0], group_id=1),
        build_shape("fig", [2, 2, 4, 4], "mask", np.ones((3, 3), bool), group_id=1),
    ],
    ids=["polygon", "mask"],
)
def test_box_of_a_group_encloses_its_rectangle_and_mask(shape, tmp_path):
    rectangle = build_shape("fig", [30, 30, 50, 40], "rectangle", group_id=1)
    dataset = read_shapes(tmp_path, [shape, rectangle])
    assert get_objects(dataset.splits["train"]) == {"a.png": [("fig", [2, 2, 48, 38])]}
