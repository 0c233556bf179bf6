import multiprocessing

import numpy as np
import pycocotools.mask
import pytest

from swin_det.data import open_dataset, read_image
from swin_det.data.synthetic import CLASSES, IMAGE_COUNTS, generate_shapes
from swin_det.errors import DatasetError


def read_files(root):
    return {path.relative_to(root): path.read_bytes() for path in root.glob("*/*")}


def test_masks_cover_drawn_shapes(tmp_path):
    dataset = open_dataset(generate_shapes(tmp_path))
    assert dataset.classes == tuple(CLASSES) and not dataset.problems
    assert {name: len(split) for name, split in dataset.splits.items()} == IMAGE_COUNTS
    val = dataset.splits["val"]
    for index in range(len(val)):
        bright = read_image(val.paths[index]).max(axis=2) > 120
        masks = pycocotools.mask.decode(list(val.get_instances(index, dataset.classes).masks)).any(
            axis=2
        )
        assert np.sum(bright & masks) > 0.85 * np.sum(bright | masks)


def test_concurrent_generation_is_deterministic(tmp_path):
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.map(generate_shapes, [tmp_path / "shared"] * 3, chunksize=1)
    assert read_files(tmp_path / "shared") == read_files(generate_shapes(tmp_path / "alone")) != {}


def test_nonempty_directory_is_refused(tmp_path):
    (tmp_path / "images").mkdir()
    with pytest.raises(DatasetError, match="contains other files"):
        generate_shapes(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["images"]
