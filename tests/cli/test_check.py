import json

import numpy as np
import pytest
from PIL import Image

from swin_det.visualization.renderer import get_class_color
from tests.data.helpers import (
    SPECIAL_NAMES,
    build_coco,
    run_command,
    write_dataset,
    write_images,
    write_json,
)


@pytest.fixture(autouse=True)
def use_tmp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_json_summary_of_real_data(real_data):
    status, out, _ = run_command("check", real_data / "fruits_nuts", "--json")
    assert status == 0
    assert json.loads(out) == {
        "classes": ["date", "fig", "hazelnut"],
        "splits": {
            "train": {"images": 13, "instances": 114},
            "val": {"images": 5, "instances": 51},
        },
        "problems": [],
        "blocking": [],
    }


def test_check_does_not_modify_dataset(tmp_path):
    root = write_dataset(tmp_path / "data", classes=SPECIAL_NAMES)
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    status, out, _ = run_command("check", root, "--sheet", "sheet.png")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0 and ["instances", "40", "40"] in rows
    assert all([name, "5", "5"] in rows for name in SPECIAL_NAMES)
    assert (np.array(Image.open("sheet.png")) == get_class_color(7)).all(axis=2).any()
    assert before == {path: path.stat().st_mtime_ns for path in root.rglob("*")}


def test_blocking_problems_fail_unless_skipped(tmp_path):
    (write_dataset(tmp_path / "data") / "images/val2.png").unlink()
    status, out, err = run_command("check", "data", "--json")
    summary = json.loads(out)
    assert status == 1 and "--skip-bad" in err
    assert summary["splits"]["val"] == {"images": 4, "instances": 12}
    assert "val2.png" in summary["problems"][0] and summary["blocking"] == summary["problems"]
    assert json.loads(run_command("check", "data", "--json", "--skip-bad")[1])["blocking"] == []
    assert "".join(run_command("check", "data")[1:]).count("val2.png") == 1
    assert run_command("check", "data", "--skip-bad")[0] == 0
    assert (tmp_path / "work_dirs/contact_sheet.jpg").exists()


def test_undersized_objects_are_reported(tmp_path):
    small = dict(bbox=[0, 0, 9, 9], segmentation=[[0, 0, 9, 0, 9, 9]])
    write_dataset(tmp_path / "data", lambda content, _: content["annotations"][3].update(small))
    problems = json.loads(run_command("check", "data", "--json", "--image-size", 48)[1])["problems"]
    assert "under 8 pixels" in problems[0] and "(1): 1 in 'train2.png'" in problems[0]


def test_flags_override_layout(tmp_path):
    flags = []
    for split, count in (("train", 3), ("val", 2)):
        write_images(tmp_path / f"photos of {split}", build_coco(split, count))
        file = write_json(tmp_path / f"labels/{count}.json", build_coco(split, count))
        flags += [f"--{split}-annotations", file, f"--{split}-images", f"photos of {split}"]
    status, out, _ = run_command("check", "--json", *flags)
    assert status == 0 and [s["images"] for s in json.loads(out)["splits"].values()] == [3, 2]


def test_sheet_does_not_overwrite_dataset_image(tmp_path):
    image = write_dataset(tmp_path / "data") / "images/val1.png"
    before = image.read_bytes()
    assert run_command("check", "data", "--sheet", image)[0] == 1
    assert image.read_bytes() == before


def update_records(edit):
    return lambda content: [item.update(edit(item)) for item in content["annotations"]]


def normalize(numbers):
    return [number / 64 for number in numbers]


@pytest.mark.parametrize(
    ("split", "edit", "message", "is_blocking"),
    [
        ("val", lambda c: c.update(annotations=[]), "no instances to validate on: none", False),
        (
            "val",
            update_records(lambda _: dict(iscrowd=1)),
            "validate on: all have iscrowd 1",
            False,
        ),
        ("train", update_records(lambda _: dict(iscrowd=1)), "train on: all have iscrowd 1", True),
        (
            "train",
            lambda c: c.update(annotations=c["annotations"] * 2),
            "false negatives (15)",
            False,
        ),
        ("val", lambda c: c["images"].append(dict(c["images"][0], id=9)), "several ids", False),
        ("val", lambda c: c["categories"][1].update(name="Figs"), "'fig' and 'Figs'", False),
        (
            "val",
            update_records(lambda a: dict(bbox=normalize(a["bbox"]))),
            "height (15): 3 in",
            True,
        ),
        (
            "train",
            update_records(lambda a: dict(bbox=normalize(a["bbox"]))),
            "look normalized",
            True,
        ),
        (
            "val",
            update_records(lambda _: dict(bbox=[9, 9, 1 / 3, 5], segmentation=None)),
            "[9.0, 9.0, 0.33, 5.0] in",
            False,
        ),
        (
            "train",
            update_records(lambda a: dict(segmentation=[normalize(a["segmentation"][0])])),
            "polygon looks normalized",
            True,
        ),
    ],
)
def test_problem_severity(split, edit, message, is_blocking, tmp_path):
    write_dataset(tmp_path / "data", lambda content, name: name == split and edit(content))
    status, out, _ = run_command("check", "data", "--json")
    summary = json.loads(out)
    assert message in "".join(summary["blocking" if is_blocking else "problems"])
    assert status == bool(summary["blocking"]) == is_blocking


def test_instances_with_same_box_are_not_duplicates(tmp_path):
    def add_same_box(content, _):
        first = content["annotations"][0]
        content["annotations"].append(dict(first, segmentation=[first["segmentation"][0] * 2] * 2))
        content["annotations"][-1]["segmentation"][1] = first["segmentation"][1]

    write_dataset(tmp_path / "data", add_same_box)
    assert json.loads(run_command("check", "data", "--json")[1])["problems"] == []


@pytest.mark.parametrize(
    ("edit", "notes"),
    [
        (update_records(lambda _: dict(segmentation=[])), ["The train split has no masks, so"]),
        (
            update_records(lambda a: dict(iscrowd=1) if a["id"] == 1 else dict(segmentation=[])),
            ["The train split has no masks, except crowd regions, so"],
        ),
        (update_records(lambda _: dict(iscrowd=1)), []),
        (lambda c: [image.update(width=99) for image in c["images"]], []),
    ],
)
def test_missing_masks_note(edit, notes, tmp_path):
    write_dataset(tmp_path / "data", lambda content, name: name == "train" and edit(content))
    lines = run_command("check", "data")[1].splitlines()
    assert [line.partition(" only")[0] for line in lines if "no masks" in line] == notes


def test_missing_categories_error(tmp_path):
    write_dataset(tmp_path / "data", lambda content, _: content.pop("categories"))
    status, _, err = run_command("check", "data")
    assert status == 1 and 'no "categories"' in err


@pytest.mark.parametrize(
    "files",
    [
        ("annotations/train.json", "annotations/eval.json", "annotations/test.json"),
        ("train/annotations.json", "dev/annotations.json", "test/annotations.json"),
    ],
)
def test_unused_json_file_is_reported(files, tmp_path):
    for split, file in zip(("train", "val", "test"), files, strict=True):
        write_images(tmp_path / "data/images", build_coco(split))
        write_json(tmp_path / "data" / file, build_coco(split))
    (problem,) = json.loads(run_command("check", "data", "--json")[1])["problems"]
    assert problem.endswith(f"--val-annotations FILE (1): {tmp_path / 'data' / files[1]}")
