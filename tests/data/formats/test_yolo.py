import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from swin_det.data import open_dataset
from swin_det.data.formats.yolo import MAX_CONFIG_BYTES, MAX_LABEL_BYTES
from swin_det.errors import DatasetError
from tests.data.formats.writers import format_yolo_box, get_objects, write_files

LINE, OBJECT = "1 0.5 0.5 0.25 0.5\n", ("fig", [24, 12, 16, 24])
NAMES, CLASS_LIST = "names: [date, fig]\n", "date\nfig\n"
SPLIT_DIRECTORIES = "train: images/train\nval: images/val\n"
# The image directory, the label directory and the description files; {} is the split.
LAYOUTS = {
    "ultralytics": (
        "images/{}",
        "labels/{}",
        {"a.yaml": f"path: ../datasets/a\n{SPLIT_DIRECTORIES}test:\n{NAMES}"},
    ),
    "path key": ("d/images/{}", "d/labels/{}", {"a.yml": f"path: d\n{SPLIT_DIRECTORIES}{NAMES}"}),
    "sparse names": (
        "images/{}",
        "labels/{}",
        {"a.yaml": SPLIT_DIRECTORIES + "names: {1: fig, 7: date}"},
    ),
    "roboflow": (
        "{}/images",
        "{}/labels",
        {
            "data.yaml": f"train: ../train/images\nval: ../val/images\ntest: ../test/images\n"
            f"nc: 2\n{NAMES}roboflow: {{version: 1}}"
        },
    ),
    "stale absolute paths": (
        "{}/images",
        "{}/labels",
        {"data.yaml": f"train: /content/d/train/images\nval: [C:\\d\\val\\images]\n{NAMES}"},
    ),
    "cvat ultralytics": (
        "images/{}",
        "labels/{}",
        {
            "data.yaml": f"path: .\nTrain: Train.txt\nValidation: v.txt\n{NAMES}",
            "Train.txt": "data/images/train/a.png\n./images/train/b.png\n",
            "v.txt": "images/val/c.png\r\n\r\n",
        },
    ),
    "cvat darknet": (
        "obj_{}_data",
        "obj_{}_data",
        {
            "obj.data": "classes = 2\ntrain = data/train.txt\nvalid = data/test.txt\n"
            "names = data/obj.names\nbackup = backup/\n",
            "obj.names": CLASS_LIST,
            "train.txt": "data/obj_train_data/a.png\ndata/obj_train_data/b.png",
            "test.txt": "data/obj_val_data/c.png",
        },
    ),
    "darknet lists": (
        "obj",
        "obj",
        {
            "obj.names": CLASS_LIST,
            "train.txt": "data/obj/a.png\ndata/obj/b.png",
            "valid.txt": "data/obj/c.png",
        },
    ),
    "labelimg": ("{}", "{}", {"train/classes.txt": CLASS_LIST, "val/classes.txt": CLASS_LIST}),
    "class list beside labels": (
        "images/{}",
        "labels/{}",
        {"labels/classes.txt": CLASS_LIST, "notes.json": "{}"},
    ),
    "extra directory level": (
        "x/images/{}",
        "x/labels/{}",
        {"x/a.yaml": SPLIT_DIRECTORIES + NAMES},
    ),
}


def write_yolo(root, label=LINE, layout="ultralytics", **overrides):
    """Write a.png with `label` and b.png with no label file for training, and c.png."""
    images, labels, files = LAYOUTS[layout]
    files = {**files, **overrides, f"{images.format('train')}/b.png": None}
    for split, stem, content in (("train", "a", label), ("val", "c", LINE)):
        files[f"{images.format(split)}/{stem}.png"] = None
        files[f"{labels.format(split)}/{stem}.txt"] = content
    return write_files(root, files)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(layout, tmp_path):
    dataset = open_dataset(write_yolo(tmp_path, layout=layout), None)
    assert sorted(dataset.classes) == ["date", "fig"] and not dataset.problems
    assert {name: get_objects(split) for name, split in dataset.splits.items()} == {
        "train": {"a.png": [OBJECT], "b.png": []},
        "val": {"c.png": [OBJECT]},
    }


@pytest.mark.parametrize(
    "label",
    [
        b"\xef\xbb\xbf1 0.5 0.5 0.25 0.5\r\n\r\n",
        LINE.encode("utf-16"),
        "  1.0\t.5 5e-1  0.25 0.5  # a comment",
        "1 0.375 0.25 0.625 0.25 0.625 0.75",
    ],
)
def test_label_file_variants(label, tmp_path):
    dataset = open_dataset(write_yolo(tmp_path, label))
    assert get_objects(dataset.splits["train"])["a.png"] == [OBJECT] and not dataset.problems


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 0,5 0,5 0,2 0,2", "decimal points"),
        ("fig 0.5 0.5 0.2 0.2", "not space-separated numbers"),
        ("1 0.5 0.5 0.2 0.2 0.9", "5 values"),
        ("2 0.5 0.5 0.2 0.2", "not among the names"),
        ("1 32 24 10 10", "not fractions"),
        ("1 nan 0.5 0.2 0.2", "not fractions"),
    ],
)
def test_invalid_line_is_reported_with_its_number(line, message, tmp_path):
    write_yolo(tmp_path, LINE + line)
    with pytest.raises(DatasetError, match=rf"{message}.*a\.txt:2"):
        open_dataset(tmp_path).require_usable()
    assert open_dataset(tmp_path, skip_bad=True).splits["train"].instance_count == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (f"{SPLIT_DIRECTORIES}nc: 3\n{NAMES}", "declares 3 classes but names 2"),
        (f"train: images/train\nval: images/vl\n{NAMES}", "'images/vl' as its val split"),
        (f"{SPLIT_DIRECTORIES}names: [[a], b]", "list of class names"),
        ("names: [a", "not valid YAML"),
        ("names: " + "[" * 5000, "nests"),
        (NAMES + "#" * MAX_CONFIG_BYTES, "limit of 1 MiB"),
    ],
    ids=range(6),
)
def test_invalid_config_is_refused(config, message, tmp_path):
    with pytest.raises(DatasetError, match=message):
        open_dataset(write_yolo(tmp_path, **{"a.yaml": config}))


def test_oversized_label_file_is_not_read(tmp_path):
    with open(write_yolo(tmp_path) / "labels/train/a.txt", "wb") as file:
        file.truncate(MAX_LABEL_BYTES + 1)
    with pytest.raises(DatasetError, match="limit of 64 MiB"):
        open_dataset(tmp_path).require_usable()


def test_names_stay_text_and_keypoints_are_skipped(tmp_path):
    config = {"a.yaml": f"{SPLIT_DIRECTORIES}kpt_shape: [2, 2]\nnames: [01, no]"}
    dataset = open_dataset(write_yolo(tmp_path, LINE.strip() + " .1 .1 .9 .9", **config) / "a.yaml")
    assert dataset.classes == ("01", "no")
    assert get_objects(dataset.splits["train"])["a.png"] == [("no", OBJECT[1])]


def test_identical_train_and_val_entries_use_a_holdout(tmp_path):
    write_yolo(tmp_path, **{"a.yaml": f"train: images\nval: images\n{NAMES}"})
    train, val = open_dataset(tmp_path).splits.values()
    assert (val.source.holdout, len(train) + len(val)) == ("val", 3)


def test_modified_and_added_label_files_invalidate_the_cache(tmp_path):
    assert open_dataset(write_yolo(tmp_path)).splits["train"].instance_count == 1
    write_files(tmp_path, {"labels/train/a.txt": LINE * 2})
    assert open_dataset(tmp_path).splits["train"].instance_count == 2
    write_files(tmp_path, {"labels/train/b.txt": LINE})
    assert open_dataset(tmp_path).splits["train"].instance_count == 3


@given(
    names=st.lists(
        st.text("ab1 :#'\"é榛-", min_size=1).map(lambda s: f"x{s}x"),
        min_size=2,
        max_size=4,
        unique=True,
    ),
    boxes=st.lists(st.tuples(*[st.integers(2, 24)] * 4), max_size=5),
    as_mapping=st.booleans(),
)
def test_written_boxes_round_trip(names, boxes, as_mapping, tmp_path_factory):
    labels = np.arange(len(boxes)) % len(names)
    text = "".join(format_yolo_box(i, box, (64, 48)) for i, box in zip(labels, boxes, strict=True))
    config = SPLIT_DIRECTORIES + yaml.safe_dump(
        dict(names=dict(enumerate(names)) if as_mapping else names)
    )
    root = write_yolo(tmp_path_factory.mktemp("yolo"), text, **{"a.yaml": config})
    expected = [(names[i], list(box)) for i, box in zip(labels, boxes, strict=True)]
    assert get_objects(open_dataset(root).splits["train"])["a.png"] == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (".2 .4 1 .3 .6 1", "has 11 values.*kpt_shape"),
        (".2 .4 2 .3 .6 2", "kpt_shape.*11 values"),
        (".9 1", "has 7 values.*track id"),
        (".9 17", "track id.*7 values"),
        (".9", "confidence.*6 values"),
    ],
)
def test_extra_columns_are_not_read_as_polygons(columns, message, tmp_path):
    with pytest.raises(DatasetError, match=message):
        open_dataset(write_yolo(tmp_path, f"0 .25 .5 .2 .4 {columns}")).require_usable()


def test_keypoints_without_visibility_flags_warn(tmp_path):
    (problem,) = open_dataset(write_yolo(tmp_path, "1 .6 .5 .2 .4 .55 .4 .65 .6")).problems
    assert "kpt_shape" in problem.text and not problem.blocking


def test_image_directory_without_labels_is_reported(tmp_path):
    write_files(write_yolo(tmp_path), {"images/train/x/c.png": None, "images/train/x/d.png": None})
    (problem,) = open_dataset(tmp_path).problems
    assert "no label files" in problem.text and not problem.blocking
    write_files(tmp_path, {"labels/x_labels/d.txt": LINE})
    with pytest.raises(DatasetError, match=r"another directory.*x_labels/d\.txt"):
        open_dataset(tmp_path).require_usable()


@pytest.mark.parametrize("is_explicit", [False, True])
def test_each_label_directory_uses_its_own_class_list(is_explicit, tmp_path):
    lists = {"labels/train/classes.txt": CLASS_LIST, "labels/val/classes.txt": "fig\nplum\n"}
    (write_yolo(tmp_path, **lists) / "a.yaml").unlink()
    options = {f"{path.split('/')[1]}_annotations": tmp_path / path for path in lists}
    train, val = open_dataset(tmp_path, **(options if is_explicit else {})).splits.values()
    assert get_objects(train)["a.png"] == [OBJECT]
    assert get_objects(val) == {"c.png": [("plum", OBJECT[1])]}


@pytest.mark.parametrize("entry", ["images/", "./images", "[images]", "empty.txt"])
def test_equivalent_or_empty_val_entry_uses_a_holdout(entry, tmp_path):
    write_yolo(tmp_path, **{"a.yaml": f"train: images\nval: {entry}\n{NAMES}", "empty.txt": "\n"})
    train, val = open_dataset(tmp_path).splits.values()
    assert (val.source.holdout, len(train) + len(val)) == ("val", 3)
