"""The stored threshold, selecting detections, and `predict`'s CSV, YOLO and annotation ids."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from PIL import Image, ImageDraw
from pycocotools.coco import COCO

from swin_det import Detector
from swin_det.apis.predict import predict
from swin_det.data import DatasetOptions
from swin_det.data.formats import read_annotations
from swin_det.errors import ConfigError, DatasetError
from tests.apis.helpers import generate_image
from tests.apis.test_predict import run_predict, write_image
from tests.data.helpers import write_json


def test_stored_threshold_limits_counts_and_not_results(work_dir, detector, tmp_path, capsys):
    expected = detector(generate_image())
    checkpoint = torch.load(work_dir / "epoch_1.pth")
    checkpoint["meta"]["score_threshold"] = threshold = float(expected.scores[2:4].mean())
    torch.save(checkpoint, path := tmp_path / "best.pth")
    assert run_predict(path, write_image(tmp_path / "a.png"), out=tmp_path / "out") == 0
    assert f"3 objects in 1 image score at least {threshold}" in capsys.readouterr().out
    assert len(json.loads((tmp_path / "out/predictions.json").read_text())) == len(expected)
    assert Detector(path)(generate_image()).draw() == expected[:3].draw(0)


def test_indexing_and_filtering(detector):
    detections = detector(generate_image())
    entries, name = detections.to_coco(), detections.names[0]
    assert detections[[2, 0]].to_coco() == [entries[2], entries[0]]
    assert [item.to_coco()[0] for item in detections] == entries
    assert detections.filter(0, name).to_coco() == [
        e for e in entries if e["category_name"] == name
    ]
    assert detections.filter(1).to_coco() == detections[:0].filter(classes=name).to_coco() == []
    with pytest.raises(ConfigError, match="no class 'figs'"):
        detections.filter(classes=["figs"])


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", '=a,"b"\n=c'])
def test_csv_cells_are_never_formulas(name, detector, tmp_path):
    detector.classes, detector.score_threshold = (name,) * 3, 0.1
    predict(detector, write_image(tmp_path / "=a.png"), tmp_path, draw=False, formats=["csv"])
    with (tmp_path / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(row["file_name"], row["class"]) for row in rows} == {("'=a.png", f"'{name}")}
    boxes = [[float(row[key]) for key in ("x1", "y1", "x2", "y2")] for row in rows]
    np.testing.assert_allclose(boxes, detector(generate_image()).boxes, atol=0.01)


def test_yolo_boxes_and_corrected_labels(detector, tmp_path):
    image, out = write_image(tmp_path / "a.png"), tmp_path / "out"
    predict(detector, image, out, formats=["yolo"])
    expected, table = detector(image).filter(), np.loadtxt(out / "labels/a.txt")
    corners = np.hstack([table[:, 1:3] + sign * table[:, 3:] / 2 for sign in (-1, 1)])
    np.testing.assert_allclose(corners * (120, 90, 120, 90), expected.boxes, atol=0.01)
    names = yaml.safe_load((out / "data.yaml").read_text())["names"]
    assert [names[label] for label in table[:, 0]] == expected.names

    (out / "labels/a.txt").write_text("corrected")
    assert "--overwrite" in predict(detector, image, out, formats=["yolo"]).errors[0]
    assert (out / "labels/a.txt").read_text() == "corrected"
    with pytest.raises(DatasetError, match="would share a YOLO label file"):
        predict(detector, [image, write_image(tmp_path / "a.jpg")], out, formats=["yolo"])


def test_yolo_polygon_follows_the_mask(detector):
    from pycocotools import mask as coco_masks

    from swin_det.apis.label_formats import format_yolo_polygons

    ImageDraw.Draw(mask := Image.new("L", (120, 90))).pieslice((20, 10, 90, 70), 0, 270, 1)
    expected = coco_masks.encode(np.asfortranarray(mask))
    line = format_yolo_polygons(replace(detector(generate_image())[0], masks=[expected]))
    polygon = np.array(line.split()[1:], float).reshape(-1, 2) * (120, 90)
    actual = coco_masks.frPyObjects([polygon.ravel().tolist()], 90, 120)
    assert coco_masks.iou(actual, [expected], [0]) > 0.95


def test_results_with_annotation_ids_load_in_pycocotools(work_dir, detector, tmp_path, capsys):
    for seed, name in enumerate("abc"):
        write_image(tmp_path / f"images/{name}.png", seed)
    images = [
        dict(id=i, file_name=f"{n}.png", width=120, height=90) for n, i in [("c", 9), ("a", 70)]
    ]
    categories = [dict(id=50 - label, name=name) for label, name in enumerate(detector.classes)]
    content = dict(info={}, images=images, categories=categories, annotations=[])
    flags = "--annotations", str(path := write_json(tmp_path / "val.json", content))
    assert run_predict(work_dir, tmp_path / "images", out=tmp_path / "out", flags=flags) == 0
    assert "b.png" in capsys.readouterr().err
    results = COCO(path).loadRes(str(tmp_path / "out/predictions.json"))
    for image_id, seed in ((70, 0), (9, 2)):
        actual = [entry["category_id"] for entry in results.imgToAnns[image_id]]
        assert actual == (50 - detector(generate_image(seed=seed)).labels).tolist()


@pytest.mark.parametrize("output_name", ["dataset", "results"])
def test_yolo_labels_read_back_as_a_dataset(detector, tmp_path, output_name):
    images, out = tmp_path / "dataset/images", tmp_path / output_name
    for seed, name in enumerate(["a.png", "b.png", "night/a.png"]):
        write_image(images / name, seed)
    summary = predict(detector, images, out, formats=["yolo", "csv"])
    options = DatasetOptions(data=out, images=images if output_name == "results" else None)
    annotations = read_annotations(options.find_sources()["train"])
    assert len(annotations.images) == 3
    assert len(annotations.select_instances(np.arange(3))) == summary.class_counts.total() > 0


def test_csv_can_be_added_and_keeps_corrections(detector, tmp_path):
    image, out = write_image(tmp_path / "a.png"), tmp_path / "out"
    predict(detector, image, out, draw=False)
    for _ in range(2):
        assert not predict(detector, image, out, draw=False, formats=["csv"]).errors
    (out / "predictions.csv").write_text("corrected")
    assert "--overwrite" in predict(detector, image, out, draw=False, formats=["csv"]).errors[0]
    summary = predict(detector, image, out, draw=False, overwrite=True)
    assert summary.notes[-1] == "left from an earlier run: predictions.csv"
    assert (out / "predictions.csv").read_text() == "corrected"


def test_a_selection_is_never_silently_empty(detector):
    detections = replace(detector(generate_image()), draw_threshold=1.0)
    assert len(detections.filter(0).filter(classes=detector.classes)) == len(detections) > 0
    with pytest.raises(ConfigError, match=r"filter\(classes"):
        detections[detections.names == detector.classes[0]]


def test_csv_never_replaces_an_input(detector, tmp_path):
    path = write_image(tmp_path / "a.png").rename(tmp_path / "predictions.csv")
    with pytest.raises(ConfigError, match="would overwrite the input"):
        predict(detector, path, tmp_path, draw=False, formats=["csv"], overwrite=True)
