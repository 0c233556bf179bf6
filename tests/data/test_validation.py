"""Unusable images and annotations are reported before training starts."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from swin_det.data import image_files, open_dataset, read_annotations
from swin_det.data.image_files import UNMATCHED, find_identical_files, match_names
from swin_det.data.json_files import MAX_JSON_BYTES
from swin_det.errors import DatasetError
from tests.data.helpers import (
    build_coco,
    generate_pixels,
    run_command,
    write_dataset,
    write_images,
    write_json,
)


def get_error_message(root):
    with pytest.raises(DatasetError, match="--skip-bad") as caught:
        open_dataset(root).require_usable()
    return str(caught.value)


def count_after_skipping(root):
    dataset = open_dataset(root, skip_bad=True)
    dataset.require_usable()
    return len(dataset.splits["train"]), dataset.splits["train"].instance_count


def write_truncated(path, image_format):
    Image.fromarray(generate_pixels("x")).save(path, image_format)
    path.write_bytes(path.read_bytes()[:-600])


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.unlink(), "images missing"),
        (lambda path: path.write_text("<html>"), "not an image"),
        (lambda path: path.write_text(""), "not an image"),
        (lambda path: write_truncated(path, "JPEG"), "truncated"),
        (lambda path: write_truncated(path, "PNG"), "truncated"),
        (lambda path: Image.new("RGB", (48, 64)).save(path, "JPEG"), "48×64, but its annotations"),
        (lambda path: Image.new("RGB", (32, 24)).save(path), "record 64×48"),
    ],
)
def test_bad_image_blocks_until_skipped(corrupt, message, large, tmp_path, monkeypatch):
    if large:
        monkeypatch.setattr(image_files, "MAX_DECODED_PIXELS", 0)
    corrupt(write_dataset(tmp_path) / "images/train2.png")
    text = get_error_message(tmp_path)
    assert message in text and "(1)" in text and "train2.png" in text
    assert count_after_skipping(tmp_path) == (4, 12)


def test_error_lists_first_five_names(tmp_path):
    write_json(tmp_path / "train.json", build_coco(count=30))
    write_json(tmp_path / "val.json", build_coco("val"))
    assert "(30): 'train1.png', " in get_error_message(
        tmp_path
    ) and "and 25 more" in get_error_message(tmp_path)


def test_missing_image_does_not_match_same_name(tmp_path):
    def move_into_directories(content, split):
        if split == "train":
            content["images"][0]["file_name"] = "a/1.png"
            content["images"][1]["file_name"] = "b/1.png"

    images = write_dataset(tmp_path, move_into_directories) / "images"
    (images / "a").mkdir()
    (images / "train1.png").rename(images / "a/1.png")
    assert "(1): 'b/1.png'" in get_error_message(tmp_path)
    (images / "a/1.png").rename(images / "1.png")
    assert "are ambiguous" in get_error_message(tmp_path)


@pytest.mark.parametrize(
    ("fields", "message", "instances"),
    [
        (dict(image_id=99), "refer to no image (1): id 1 in image_id 99", 14),
        (dict(category_id=0), "refer to no category (1): id 1 in 'train1.png'", 14),
        (dict(segmentation=dict(size=[10, 10], counts=[50, 50])), "another image size", 15),
        (dict(segmentation=dict(size=[48, 64], counts=[5, 5])), "corrupt", 15),
        (dict(segmentation=dict(size=[48, 64], counts="b'PP3'")), "corrupt", 15),
        (dict(segmentation=[[0, 0, 1e12, 0, 5, 5]]), "corrupt", 15),
        (dict(segmentation=[[0, 0, float("nan"), 0, 5, 5]]), "corrupt", 15),
        (dict(segmentation="mask.png"), "corrupt", 15),
    ],
)
def test_bad_annotation_blocks_until_skipped(fields, message, instances, tmp_path):
    write_dataset(tmp_path, lambda content, _: content["annotations"][0].update(fields))
    assert message in get_error_message(tmp_path)
    assert count_after_skipping(tmp_path) == (5, instances)


def test_normalized_boxes_are_fatal(tmp_path):
    boxes = [dict(image_id=1, category_id=1, bbox=[0.1, 0.1, 0.5, 0.5])]
    write_dataset(tmp_path, lambda content, _: content.update(annotations=boxes))
    with pytest.raises(DatasetError, match=r"no instances to train on.*in pixels"):
        open_dataset(tmp_path, skip_bad=True).require_usable()


def test_single_image_cannot_be_split(tmp_path):
    write_images(tmp_path, build_coco(count=1))
    with pytest.raises(DatasetError, match="too few annotated images"):
        open_dataset(write_json(tmp_path / "a.json", build_coco(count=1))).require_usable()


def test_validation_image_in_training_is_reported(tmp_path):
    images = write_dataset(tmp_path) / "images"
    shutil.copy(images / "train3.png", images / "val1.png")
    (problem,) = open_dataset(tmp_path).problems
    assert problem.subjects == (f"{images}/val1.png = {images}/train3.png",)


def test_equal_size_files_are_compared_by_content(tmp_path):
    contents = dict(a=bytes(20_000), b=b"1" + bytes(19_999), c=bytes(20_000), d=b"1" * 20_000)
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    a, b, c, d = (str(tmp_path / name) for name in contents)
    assert find_identical_files([a, d], [b, c]) == {a: c}


def test_skip_bad_decodes_every_image(tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "MAX_DECODED_PIXELS", 0)
    path = write_dataset(tmp_path) / "images/train2.png"
    content = path.read_bytes()
    path.write_bytes(content[:2000] + content[5000:])
    assert count_after_skipping(tmp_path) == (4, 12)


def test_xyxy_boxes_are_reported(tmp_path):
    boxes = [dict(image_id=n, category_id=1, bbox=[40, y, 60, 30]) for y, n in enumerate([1, 1, 3])]
    dataset = open_dataset(write_dataset(tmp_path, lambda c, _: c.update(annotations=boxes)))
    assert "x, y, width, height) (3): 2 in 'train1.png', 1 in" in dataset.problems[1].text


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "look like x1, y1, x2, y2"),
        (lambda x, y, w, h: [x / 640, y / 640, w / 640, h / 640], "look normalized"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "far from their masks"),
    ],
)
def test_real_boxes_in_a_wrong_format_are_fatal(convert, message, real_data, tmp_path):
    content = json.loads((real_data / "tiny_coco/annotations/instances_val2017.json").read_text())
    for item in content["annotations"][20:]:
        item["bbox"] = convert(*item["bbox"])
        if "mask" not in message:
            del item["segmentation"]
    file = write_json(tmp_path / "train.json", content)
    with pytest.raises(DatasetError, match=message):
        images = real_data / "tiny_coco/val2017"
        open_dataset(file, ["train"], images=images, skip_bad=True).require_usable()
    status, _, err = run_command(
        "evaluate", file, write_json(tmp_path / "b.json", []), "--skip-bad"
    )
    assert status == 1 and message in err


@pytest.mark.parametrize(
    ("name", "other_files"),
    [
        ("day1/1.png", ["day2/1.png"]),
        ("/home/me/day1/1.png", ["day2/1.png"]),
        ("day1/1.png", ["1.png"]),
        ("1.png", ["masks/1.png", "masks/2.png"]),
    ],
)
def test_missing_image_is_not_substituted(name, other_files):
    sibling = name.replace("1.png", "2.png")
    files = [sibling.removeprefix("/home/me/"), *other_files]
    assert match_names([name, sibling], files) == {name: UNMATCHED, sibling: 0}


def test_extreme_aspect_ratio_blocks_until_skipped(tmp_path):
    record = dict(id=99, file_name="strip.png", width=8000, height=8)
    write_dataset(tmp_path, lambda content, _: content["images"].append(record))
    Image.new("RGB", (8000, 8)).save(tmp_path / "images/strip.png")
    assert "strip.png is 8000×8" in get_error_message(tmp_path)
    assert count_after_skipping(tmp_path) == (5, 15)


def test_high_crowd_fraction_is_noted(tmp_path):
    def mark_as_crowds(content, split):
        for item in content["annotations"][:5]:
            item["iscrowd"] = 1

    assert (
        "5 of 15 instances have iscrowd 1"
        in open_dataset(write_dataset(tmp_path, mark_as_crowds)).notes[0]
    )


def dump_edited(key, **fields):
    content = build_coco()
    content[key][0].update(fields)
    return json.dumps(content).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(build_coco()).encode()[:-300], "truncated"),
        (b"", "is empty"),
        (b'{"images": [],}', "not valid JSON.*line 1"),
        ('{"images": ["caf\u00e9"]}'.encode("cp1252"), "Save it as UTF-8"),
        (b'[{"image_id": 1, "score": 0.5}]', "is a results file"),
        (b'[{"id": 1, "data": {}}]', "Label Studio"),
        (b'{"shapes": []}', "labelme"),
        (b'{"images": {"1": {}}}', "list of objects"),
        (b'{"images": [], "annotations": [{"segments_info": []}]}', "panoptic"),
        (dump_edited("images", id=2), "image id 2 is both 'train1.png' and 'train2.png'"),
        (dump_edited("categories", id=2), "category id 2 is both 'date' and 'fig'"),
        (b"[" * 200_000, "nests"),
        (dump_edited("images", width=30_000, height=30_000), "'train1.png' is 30000×30000.*limit"),
        (
            dump_edited("annotations", segmentation=dict(size=[10**5] * 2, counts="0")),
            "mask.*limit",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_error_names_cause(content, message, tmp_path):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(DatasetError, match=message):
        read_annotations(tmp_path / "a.json")


def test_file_above_size_limit_is_refused(tmp_path):
    with open(tmp_path / "a.json", "wb") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    with pytest.raises(DatasetError, match="16 GiB"):
        read_annotations(tmp_path / "a.json")


def test_modified_file_invalidates_cache(tmp_path):
    first = read_annotations(write_json(tmp_path / "a.json", build_coco()))
    assert read_annotations(tmp_path / "a.json") is first
    assert len(read_annotations(write_json(tmp_path / "a.json", build_coco(count=2))).images) == 2


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=7) | st.dictionaries(st.sampled_from(["size", "counts"]), inner)
    ),
    max_leaves=12,
)


@pytest.mark.parametrize("key", ["images", "annotations", "categories", "results"])
@given(value=JSON_VALUES)
def test_arbitrary_field_values_raise_no_traceback(key, value, tmp_path_factory):
    root = tmp_path_factory.getbasetemp() / "any-value"
    write_images(root, build_coco(count=2))
    original = build_coco(count=2)
    original["results"] = [dict(item, score=0.5) for item in original["annotations"]]
    for field in original[key][0]:
        content = {**original, key: [{**original[key][0], field: value}, *original[key][1:]]}
        results = write_json(root / "results.json", content.pop("results"))
        file = write_json(root / f"{field}.json", content)
        for arguments in (["check", file], ["evaluate", file, results]):
            status, out, err = run_command(*arguments, "--json", "--skip-bad")
            assert json.loads(out) if status == 0 else "error: " in err
