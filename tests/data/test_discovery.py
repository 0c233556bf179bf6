import random
import shutil

import pytest

from swin_det.data import open_dataset
from swin_det.errors import DatasetError
from tests.data.helpers import (
    build_coco,
    collect_samples,
    convert_to_results,
    evaluate_entries,
    get_expected_samples,
    write_dataset,
    write_images,
    write_json,
)

# The annotation file and the image directory, with {} for the split.
TWO_FILES = [
    ("annotations/instances_{}2017.json", "{}2017", "train val"),
    ("annotations/instances_{}2014.json", "images/{}2014", "train val"),
    ("annotations/instances_{}.json", "{}", "train val"),
    ("annotations/instances_{}.json", "images/{}", "train val"),
    ("annotations/instances_{}.json", "images/{}", "Train Validation"),
    ("Annotations/INSTANCES_{}.JSON", "Images", "TRAIN VAL"),
    ("{}/_annotations.coco.json", "{}", "train valid"),
    ("{}/_annotations.coco.json", "{}", "train val"),
    ("{}/annotations.json", "{}/JPEGImages", "train val"),
    ("annotations/{}.json", "images", "train val"),
    ("{}.json", "images", "train val"),
    ("annotations/instances_{}.json", "{}2017", "train val"),
    ("coco_{}.json", "images/{}", "train val"),
    ("{}/annotation_coco.json", "{}", "train val"),
    ("{}/labels.json", "images", "train val"),
    ("unzipped/{}.json", "unzipped/images", "train val"),
]
ONE_FILE = [
    ("annotations/instances_default.json", "images"),
    ("annotations/instances_default.json", "images/default"),
    ("annotations/instances_Train.json", "images/Train"),
    ("train/_annotations.coco.json", "train"),
    ("result.json", "images"),
    ("annotations.json", "JPEGImages"),
    ("my export.json", "."),
]


@pytest.mark.parametrize(("file", "directory", "split_names"), TWO_FILES)
def test_layout_with_two_splits(file, directory, split_names, tmp_path):
    for split, split_name in zip(("train", "val"), split_names.split(), strict=True):
        write_json(tmp_path / file.format(split_name), build_coco(split))
        write_images(tmp_path / directory.format(split_name), build_coco(split))
    dataset = open_dataset(tmp_path)
    assert (dataset.problems, dataset.notes) == ([], [])
    assert collect_samples(dataset) == {
        name: get_expected_samples(build_coco(name)) for name in ("train", "val")
    }
    val = dataset.splits["val"]
    assert (
        evaluate_entries(val.source.annotations, convert_to_results(val), tmp_path)["coco/segm_mAP"]
        == 1
    )


@pytest.mark.parametrize(("file", "directory"), ONE_FILE)
def test_single_file_layout_uses_holdout(file, directory, tmp_path):
    content = build_coco(count=10)
    write_json(tmp_path / file, content)
    write_images(tmp_path / directory, content)
    dataset = open_dataset(tmp_path)
    instances, val = collect_samples(dataset), dataset.splits["val"]
    assert sorted(instances["train"] + instances["val"]) == get_expected_samples(content)
    assert 0 < len(val) < 5 and f"{len(val)} of 10 images" in dataset.notes[0]
    assert not dataset.problems
    assert len(open_dataset(tmp_path, split_version=1).splits["val"]) == 2
    assert collect_samples(open_dataset(tmp_path, ["val"])) == {"val": instances["val"]}
    metrics = evaluate_entries(
        val.source.annotations, convert_to_results(val), tmp_path, "--holdout"
    )
    assert metrics["coco/segm_mAP"] == 1


def test_adjacent_images_take_precedence(tmp_path):
    write_images(
        write_json(tmp_path / "train/_annotations.coco.json", build_coco()).parent, build_coco()
    )
    (tmp_path / "images").mkdir()
    assert open_dataset(tmp_path).problems == []


def test_work_dir_and_trainval_file_are_ignored(tmp_path):
    root = write_dataset(tmp_path / "unzipped")
    write_json(tmp_path / "work_dirs/finetune/metrics.json", {})
    write_json(root / "annotations/trainval.json", build_coco())
    splits = open_dataset(tmp_path).splits
    assert [split.source.annotations.stem for split in splits.values()] == ["train", "val"]


def test_subsets_with_equal_file_names_keep_their_images(tmp_path):
    for name in ("default", "val"):
        write_json(tmp_path / f"annotations/instances_{name}.json", build_coco())
        write_images(tmp_path / "images" / name, build_coco())
    splits = {name: open_dataset(tmp_path, [name]).splits[name] for name in ("train", "val")}
    assert [split.paths[0] for split in splits.values()] == [
        str(tmp_path / "images" / name / "train1.png") for name in ("default", "val")
    ]


def test_holdout_ignores_order_and_directory_prefix(tmp_path):
    content = build_coco(count=20)
    write_images(tmp_path / "images", content)
    first = list(open_dataset(write_json(tmp_path / "a.json", content)).splits["val"].paths)
    random.Random(0).shuffle(content["images"])
    for image in content["images"]:
        image["file_name"] = "images\\" + image["file_name"]
    second = open_dataset(write_json(tmp_path / "b.json", content)).splits["val"].paths
    assert 0 < len(first) < 10 and sorted(first) == sorted(second)


@pytest.mark.parametrize("export", ["coco_instances", "coco_roboflow", "mmdet_coco"])
def test_real_exports(export, real_data):
    dataset = open_dataset(real_data / "coco_exports" / export)
    dataset.require_usable()
    assert (dataset.classes, dataset.category_ids) == (("a", "b", "c"), (1, 2, 4))
    truth = dataset.splits["val"].get_instances(0, dataset.classes)
    assert truth.boxes.tolist() == [[0, 0, 1, 2], [0, 0, 1, 9]]
    assert truth.crowd.tolist() == [False, True]


def test_other_coco_tasks_are_ignored_and_test_dev_is_unannotated(tmp_path):
    for split, name in [("train", "train2017"), ("val", "val2017"), ("test", "test2017")]:
        write_images(tmp_path / name, build_coco(split))
        for task in ("instances", "captions", "person_keypoints") * (split != "test"):
            write_json(tmp_path / f"annotations/{task}_{name}.json", build_coco(split))
    for name in ("test2017", "test-dev2017"):
        write_json(
            tmp_path / f"annotations/image_info_{name}.json",
            {"images": build_coco("test")["images"]},
        )
    splits = open_dataset(tmp_path, None).splits
    assert [(len(split), split.annotated) for split in splits.values()] == [
        (5, True),
        (5, True),
        (5, False),
    ]
    assert splits["test"].source.annotations.name == "image_info_test-dev2017.json"


def test_ambiguous_layout_lists_candidates(tmp_path):
    directory = write_dataset(tmp_path) / "annotations"
    shutil.copy(directory / "train.json", directory / "instances_train2014.json")
    with pytest.raises(
        DatasetError, match=r"(?s)train2014\.json.*train\.json.*--train-annotations"
    ):
        open_dataset(tmp_path)
    dataset = open_dataset(tmp_path, train_annotations=directory / "train.json")
    assert dataset.splits["val"].source.annotations == directory / "val.json"


def test_explicit_training_file_is_not_used_for_validation(tmp_path):
    file = write_dataset(tmp_path) / "annotations/val.json"
    dataset = open_dataset(tmp_path, train_annotations=file)
    assert [len(split) for split in dataset.splits.values()] == [4, 1]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["labels/1.txt", "images/1.jpg"], "no class names.*YOLO"),
        (["Annotations/1.xml", "JPEGImages/1.jpg"], "XML that is not Pascal VOC"),
        (["1.json", "1.png", "2.json", "2.png"], "no known layout"),
        (["a/train.json", "b/train.json"], "(?s)a/train.json.*b/train.json.*--train-annotations"),
        (["images/1.jpg"], "no annotations.*--train-annotations"),
        (["val.json"], "no train annotations.*--train-annotations"),
    ],
)
def test_unsupported_layout_is_described(files, message, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(DatasetError, match=message):
        open_dataset(tmp_path)
