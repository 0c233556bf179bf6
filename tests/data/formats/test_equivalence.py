"""A real dataset gives the same instances in every format, and converts back to COCO."""

import json

import numpy as np
import pycocotools.mask
import pytest
import torch
from pycocotools.coco import COCO

from swin_det.data import DatasetOptions, open_dataset
from swin_det.data.conversion import convert_dataset
from swin_det.errors import ConfigError, DatasetError
from swin_det.openmmlab.datasets import (
    SwinCocoDataset,
    SwinCocoMetric,
    get_dataset_options,
    get_metric_options,
)
from tests.data.formats import writers
from tests.data.helpers import encode_polygons, evaluate_entries, run_command, write_dataset

SIZE = (800, 600)
CLASSES = ("date", "fig", "hazelnut")
VARIANTS = ["yolo boxes", "yolo polygons", "voc", "labelme", "masks"]


def write_labels(variant, objects):
    """Return the suffix and content of one image's label file."""
    if variant == "yolo boxes":
        lines = [writers.format_yolo_box(label, box, SIZE) for label, box, _ in objects]
        return ".txt", "".join(lines)
    if variant == "yolo polygons":
        lines = [writers.format_yolo_polygon(label, parts[0], SIZE) for label, _, parts in objects]
        return ".txt", "".join(lines)
    if variant == "voc":
        return ".xml", writers.format_voc([(CLASSES[i], box) for i, box, _ in objects], SIZE)
    if variant == "labelme":
        shapes = [writers.build_shape(CLASSES[label], parts[0]) for label, _, parts in objects]
        return ".json", writers.format_labelme(shapes, SIZE)
    ids = np.zeros(SIZE[::-1], np.uint16)
    for number, (_, _, parts) in enumerate(objects, 1):
        ids[pycocotools.mask.decode(encode_polygons(parts, *SIZE[::-1])) > 0] = 300 * number
    return ".png", writers.encode_png(ids)


@pytest.fixture(scope="module", params=VARIANTS)
def rewritten(request, real_data, tmp_path_factory):
    """The variant, fruits_nuts in it with symlinked images, and the objects by file name."""
    root, objects_by_name = tmp_path_factory.mktemp("rewritten"), {}
    for name, source in DatasetOptions(real_data / "fruits_nuts").find_sources().items():
        coco = COCO(source.annotations)
        (root / name / "images").mkdir(parents=True)
        for image in coco.imgs.values():
            path = root / name / "images" / image["file_name"]
            path.symlink_to(source.images / image["file_name"])
            objects = objects_by_name[path.name] = [
                (CLASSES.index(coco.cats[a["category_id"]]["name"]), a["bbox"], a["segmentation"])
                for a in coco.imgToAnns[image["id"]]
            ]
            suffix, content = write_labels(request.param, objects)
            writers.write_files(root, {f"{name}/labels/{path.stem}{suffix}": content})
    if request.param.startswith("yolo"):
        (root / "data.yaml").write_text(
            f"train: train/images\nval: val/images\nnames: {[*CLASSES]}"
        )
    return request.param, root, objects_by_name


def test_boxes_and_masks_match_the_coco_original(rewritten):
    variant, root, objects_by_name = rewritten
    dataset = open_dataset(root)
    assert [(len(s), s.instance_count) for s in dataset.splits.values()] == [(13, 114), (5, 51)]
    assert dataset.classes == (("object",) if variant == "masks" else CLASSES)
    assert not dataset.problems and dataset.has_masks == (variant not in ("yolo boxes", "voc"))
    for split in dataset.splits.values():
        for index in range(len(split)):
            labels, boxes, polygons = zip(
                *objects_by_name[split.paths[index].split("/")[-1]], strict=True
            )
            actual = split.get_instances(index, dataset.classes)
            assert variant == "masks" or tuple(actual.labels) == labels
            if not dataset.has_masks:
                np.testing.assert_allclose(split.get_instance_table(index)["box"], boxes, atol=1e-3)
                continue
            rles = [encode_polygons(parts, *SIZE[::-1]) for parts in polygons]
            ious = pycocotools.mask.iou(actual.masks, rles, [0] * len(rles)).diagonal()
            # An id image has one id where objects overlap.
            assert ious.min() >= {"labelme": 1, "yolo polygons": 0.999, "masks": 0.9}[variant]


def test_ground_truth_as_predictions_scores_one(rewritten, tmp_path):
    variant, root, _ = rewritten
    output = tmp_path / "val.json"
    assert run_command("convert", root, output, "--split", "val")[0] == 0
    entries = [dict(item, score=1) for item in COCO(output).anns.values()]
    for ground_truth in (root, output):
        metrics = evaluate_entries(ground_truth, entries, tmp_path)
        assert metrics["coco/bbox_mAP"] == pytest.approx(1)
        assert metrics.get("coco/segm_mAP", 0) == pytest.approx(
            int(variant not in ("yolo boxes", "voc"))
        )


def test_converted_file_has_the_same_instances(rewritten, tmp_path):
    root = rewritten[1]
    conversion = convert_dataset(DatasetOptions(root), output := tmp_path / "all.json")
    assert (conversion.image_counts, conversion.instance_count) == ({"train": 13, "val": 5}, 165)
    actual, expected = (
        {k: v for split in dataset.splits.values() for k, v in writers.get_objects(split).items()}
        for dataset in (open_dataset(output, images=conversion.image_root), open_dataset(root))
    )
    assert actual == expected
    assert {image["split"] for image in json.loads(output.read_text())["images"]} == {
        "train",
        "val",
    }


def test_dataset_and_metric_configs_read_the_same_source(rewritten):
    options = get_dataset_options(open_dataset(rewritten[1]).splits["val"].source)
    dataset, metric = SwinCocoDataset(**options), SwinCocoMetric(**get_metric_options(options))
    metric.dataset_meta = dataset.metainfo
    for info in map(dataset.get_data_info, range(len(dataset))):
        boxes, labels = zip(*((i["bbox"], i["bbox_label"]) for i in info["instances"]), strict=True)
        instances = dict(bboxes=torch.tensor(boxes), labels=torch.tensor(labels))
        metric.process(None, [dict(info, ori_shape=SIZE[::-1], pred_instances=instances)])
    assert metric.evaluate(len(dataset))["coco/bbox_mAP"] == pytest.approx(1)


def test_several_formats_need_the_format_flag(tmp_path):
    xml = writers.format_voc([("plum", [1, 2, 30, 40])])
    write_dataset(tmp_path)
    writers.write_files(tmp_path, {f"images/train{n}.xml": xml for n in range(1, 6)})
    with pytest.raises(DatasetError, match="--format coco or --format voc"):
        open_dataset(tmp_path)
    assert open_dataset(tmp_path, format="coco").classes == CLASSES
    assert open_dataset(tmp_path, format="voc").classes == ("plum",)
    assert open_dataset(tmp_path, split_version=1).classes == CLASSES


def test_convert_does_not_overwrite_files(tmp_path):
    file = write_dataset(tmp_path) / "annotations/train.json"
    content = file.read_bytes()
    for overwrite, message in ((False, "--overwrite"), (True, "own annotation file")):
        with pytest.raises(ConfigError, match=message):
            convert_dataset(DatasetOptions(tmp_path), file, overwrite=overwrite)
    assert file.read_bytes() == content
