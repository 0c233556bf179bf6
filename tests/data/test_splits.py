"""Validation images are never trained on."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swin_det.data import SplitSource, open_dataset, read_annotations
from swin_det.data.splits import select_image_rows
from swin_det.errors import DatasetError
from tests.data.helpers import build_coco, write_dataset, write_images, write_json


def get_names(split):
    return {split.get_image_name(index) for index in range(len(split))}


def split_names(path, names, annotated_names):
    """Write a COCO file, and return the names on its training and validation sides."""
    images = [dict(id=i, file_name=name, width=9, height=9) for i, name in enumerate(names)]
    annotations = [
        dict(image_id=image["id"], category_id=1, bbox=[0, 0, 5, 5])
        for image in images
        if image["file_name"] in annotated_names
    ]
    write_json(
        path, dict(images=images, annotations=annotations, categories=[dict(id=1, name="a")])
    )
    sources = [SplitSource(path, path.parent, side) for side in ("train", "val")]
    return [{names[row] for row in select_image_rows(read_annotations(s), s)} for s in sources]


@given(
    seed=st.integers(0, 2**32),
    pattern=st.sampled_from(["{}.jpg", "day1/img_{}.png", "case{}/image.png"]),
)
def test_growth_never_moves_a_training_image_into_the_holdout(seed, pattern, tmp_path_factory):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("growth")
    all_names = [pattern.format(number) for number in rng.permutation(10_000)[:300]]
    annotated_names, trained_names = {all_names[0]}, set()
    for count in [*np.sort(rng.choice(np.arange(2, 40), 6, replace=False)), 300]:
        names = rng.permutation(all_names[:count]).tolist()
        annotated_names |= {name for name in names if rng.random() < 0.3}
        train, val = split_names(directory / f"{count}.json", names, annotated_names)
        assert train | val == set(names) and val & annotated_names
        trained_names |= train
        assert not val & trained_names
    assert 0.1 < len(val) / 300 < 0.3


def test_split_version_1_is_unchanged(tmp_path):
    content = build_coco(count=20)
    write_images(tmp_path / "images", content)
    dataset = open_dataset(write_json(tmp_path / "a.json", content), split_version=1)
    assert get_names(dataset.splits["val"]) == {f"train{number}.png" for number in [1, 13, 15, 17]}


def test_copy_of_a_training_image_stays_out_of_the_holdout(tmp_path):
    content = build_coco(count=20)
    write_images(tmp_path / "images", content)
    file = write_json(tmp_path / "a.json", content)
    train, val = map(get_names, open_dataset(file).splits.values())
    shutil.copy(tmp_path / "images" / min(train), tmp_path / "images" / min(val))
    assert list(map(get_names, open_dataset(file).splits.values())) == [train, val - {min(val)}]
    assert get_names(open_dataset(file, ["val"]).splits["val"]) == val - {min(val)}


@pytest.mark.parametrize("name", ["val", "test"])
def test_copy_of_an_evaluation_image_is_not_trained_on(name, tmp_path):
    images = write_dataset(tmp_path) / "images"
    write_images(images, build_coco("test"))
    write_json(tmp_path / "annotations/test.json", build_coco("test"))
    shutil.copy(images / "train3.png", images / f"{name}1.png")
    train, val = open_dataset(tmp_path).splits.values()
    assert (len(train), train.instance_count, len(val)) == (4, 12, 5)
    assert train.source.exclude_images == ("train3.png",)
    assert len(open_dataset(tmp_path, split_version=1).splits["train"]) == 5


def test_validating_on_the_training_images_must_be_explicit(tmp_path):
    file = write_dataset(tmp_path) / "annotations/train.json"
    shutil.copy(file, file.with_name("val.json"))
    with pytest.raises(DatasetError, match="pass the same file"):
        open_dataset(tmp_path, skip_bad=True).require_usable()
    dataset = open_dataset(tmp_path, train_annotations=file, val_annotations=file)
    dataset.require_usable()
    assert len(dataset.splits["train"]) == 5 and "inflates" in dataset.problems[0].text
