import gc
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS
from mmengine.dataset import ClassBalancedDataset
from mmengine.registry import DefaultScope
from PIL import ExifTags, Image

from swin_det.data import SplitSource, read_image
from swin_det.errors import DatasetError
from swin_det.openmmlab.datasets import get_dataset_options, get_split_source
from tests.data.helpers import (
    CLASSES,
    build_coco,
    encode_polygons,
    generate_pixels,
    write_dataset,
    write_images,
    write_json,
)


@pytest.fixture(autouse=True)
def mmdet_scope():
    with DefaultScope.overwrite_default_scope("mmdet"):
        yield


def build_dataset(root, split="train", type="SwinCocoDataset", **options):
    paths = dict(ann_file=f"annotations/{split}.json", data_prefix=dict(img="images"))
    return DATASETS.build(dict(type=type, data_root=str(root), **paths | options))


def build_pipeline(load_image, load_annotations, **options):
    return [
        dict(type=load_image),
        dict(type=load_annotations, with_mask=True, **options),
        dict(type="Resize", scale=(333, 200), keep_ratio=True),
        dict(type="RandomFlip", prob=1.0),
        dict(type="PackDetInputs"),
    ]


@pytest.mark.parametrize("poly2mask", [True, False])
@pytest.mark.parametrize("split", ["train2017", "val2017"])
def test_samples_match_coco_dataset(split, poly2mask, real_data):
    options = dict(
        data_root=str(real_data / "tiny_coco"),
        ann_file=f"annotations/instances_{split}.json",
        data_prefix=dict(img=f"{split}/"),
        filter_cfg=dict(filter_empty_gt=True, min_size=400),
    )
    transforms = build_pipeline("LoadImageFromFile", "LoadAnnotations", poly2mask=poly2mask)
    reference = CocoDataset(pipeline=transforms, **options)
    transforms = build_pipeline("SwinLoadImage", "SwinLoadAnnotations", poly2mask=poly2mask)
    actual = DATASETS.build(dict(type="SwinCocoDataset", pipeline=transforms, **options))
    assert 20 < len(actual) == len(reference) < 50
    assert actual.metainfo["classes"] == reference.metainfo["classes"]
    assert list(actual.metainfo["category_ids"]) == reference.cat_ids
    for index in range(len(reference)):
        assert actual.get_cat_ids(index) == reference.get_cat_ids(index)
        actual_sample, expected = actual[index], reference[index]
        assert torch.equal(actual_sample["inputs"], expected["inputs"])
        assert actual_sample["data_samples"].metainfo == expected["data_samples"].metainfo
        for group in ("gt_instances", "ignored_instances"):
            a, b = (sample["data_samples"].get(group) for sample in (actual_sample, expected))
            assert torch.equal(a.bboxes.tensor, b.bboxes.tensor) and torch.equal(a.labels, b.labels)
            assert np.array_equal(a.masks.to_ndarray(), b.masks.to_ndarray())


def test_instance_without_mask_and_empty_image_load(tmp_path):
    def edit(content, split):
        items = content["annotations"]
        items[0]["segmentation"] = encode_polygons(items[0]["segmentation"])
        del items[1]["segmentation"], items[3:6]

    transforms = build_pipeline("SwinLoadImage", "SwinLoadAnnotations")
    dataset = build_dataset(write_dataset(tmp_path, edit), pipeline=transforms)
    first, second = (dataset[index]["data_samples"].gt_instances for index in (0, 1))
    assert first.labels.tolist() == [0, 1, 2] and len(second) == 0
    assert first.masks.annotated.tolist() == (first.masks.areas > 0).tolist() == [True, False, True]
    assert len(build_dataset(tmp_path, filter_cfg=dict(filter_empty_gt=True))) == 4


def test_classes_are_matched_by_name(tmp_path, caplog):
    write_dataset(tmp_path)
    assert build_dataset(tmp_path).metainfo == dict(classes=CLASSES, category_ids=(1, 2, 3))
    dataset = build_dataset(tmp_path, metainfo=dict(classes=["hazelnut", "date"]))
    assert [item["bbox_label"] for item in dataset.get_data_info(0)["instances"]] == [1, 0]
    assert dataset.metainfo["category_ids"] == (3, 1)
    with pytest.raises(DatasetError, match=r"'date', 'fig', 'hazelnut', and none that it has"):
        build_dataset(tmp_path, metainfo=dict(classes=["person"]))


def test_holdout_subsets_and_wrappers(tmp_path):
    def get_image_ids(dataset):
        return [dataset.get_data_info(index)["img_id"] for index in range(len(dataset))]

    full_dataset = build_dataset(write_dataset(tmp_path), lazy_init=True)
    train, val = (build_dataset(tmp_path, holdout=side) for side in ("train", "val"))
    assert len(val) == 1 and sorted(get_image_ids(train) + get_image_ids(val)) == get_image_ids(
        full_dataset
    ) == [1, 2, 3, 4, 5]
    assert get_image_ids(build_dataset(tmp_path, indices=2)) == [1, 2]
    assert get_image_ids(full_dataset.get_subset([4, 0])) == [5, 1] and get_image_ids(
        full_dataset.get_subset(-1)
    ) == [5]
    assert len(ClassBalancedDataset(full_dataset, oversample_thr=4)) == 10


def test_bad_image_raises_unless_skipped(tmp_path):
    (write_dataset(tmp_path) / "images/train1.png").unlink()
    with pytest.raises(DatasetError, match=r"(?s)train1\.png.*skip_bad=True"):
        build_dataset(tmp_path)
    dataset = build_dataset(tmp_path, skip_bad=True, pipeline=[dict(type="SwinLoadImage")])
    assert len(dataset) == 4
    (tmp_path / "images/train2.png").write_text("broken since")
    with pytest.raises(DatasetError, match=r"train2\.png"):
        dataset[0]


def test_config_options_round_trip_and_exclude_images(tmp_path):
    root = write_dataset(tmp_path)
    source = SplitSource(root / "annotations/train.json", root / "images")
    source = replace(source, split_version=1, exclude_images=("train2.png",))
    assert get_split_source(get_dataset_options(source)) == source
    dataset = build_dataset(root, **get_dataset_options(source))
    assert [dataset.get_data_info(i)["img_id"] for i in range(len(dataset))] == [1, 3, 4, 5]


def test_image_resized_to_zero_rows_is_named(tmp_path):
    record = dict(id=99, file_name="strip.png", width=2000, height=10)
    write_dataset(tmp_path, lambda content, _: content["images"].append(record))
    Image.new("RGB", (2000, 10)).save(tmp_path / "images/strip.png")
    transforms = [dict(type="SwinLoadImage"), dict(type="Resize", scale=(64, 64), keep_ratio=True)]
    with pytest.raises(DatasetError, match=r"strip\.png \(2000×10\).*--image-size"):
        build_dataset(tmp_path, pipeline=transforms)[5]


def test_ignored_exif_flag_survives_pipeline(tmp_path):
    write_dataset(tmp_path)
    for number, orientation in ((1, 3), (2, 6)):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        name = f"train{number}.png"
        Image.fromarray(generate_pixels(name)).save(tmp_path / "images" / name, exif=exif)
    transforms = [dict(type="SwinLoadImage"), dict(type="PackDetInputs")]
    sample = pickle.loads(pickle.dumps(build_dataset(tmp_path, pipeline=transforms)[0]))
    assert np.array_equal(sample["inputs"].permute(1, 2, 0).flip(2), generate_pixels("train1.png"))
    assert np.array_equal(
        read_image(sample["data_samples"].img_path), generate_pixels("train1.png")
    )


def test_object_count_is_independent_of_dataset_size(tmp_path):
    """A forked loader worker copies every page on which it touches a reference count."""

    def count_objects(count):
        root, content = tmp_path / str(count), build_coco(count=count)
        write_images(root / "images", content)
        write_json(root / "annotations/train.json", content)
        seen, pending = set(), [build_dataset(root)]
        while pending:
            item = pending.pop()
            if id(item) not in seen and not isinstance(item, type):
                seen.add(id(item))
                assert getattr(item, "dtype", None) != np.dtype(object)
                pending += gc.get_referents(item)
        return len(seen)

    assert count_objects(100) < count_objects(2) + 20


def test_shapes_dataset_is_generated_on_first_use(tmp_path):
    dataset = build_dataset(tmp_path / "shapes", "val", type="SwinShapesDataset")
    assert dataset.get_data_info(0)["instances"][0]["mask"]


def test_images_outside_the_value_range_are_refused(tmp_path):
    for path in write_dataset(tmp_path).glob("images/*"):
        Image.fromarray(generate_pixels(path.name)[..., 0] * np.uint16(257)).save(path)
    assert len(
        build_dataset(tmp_path, pixel_format=dict(sample_type="int", value_range=[(0, 65535)]))
    )
    with pytest.raises(DatasetError, match="far outside the model's range of 0 to 4095"):
        build_dataset(tmp_path, pixel_format=dict(sample_type="int", value_range=[(0, 4095)]))
