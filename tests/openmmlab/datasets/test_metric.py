import copy
import json
import threading

import pycocotools.mask
import pytest
import torch
from mmdet.datasets import CocoDataset
from mmdet.evaluation import CocoMetric

from swin_det.errors import ConfigError, DatasetError
from swin_det.openmmlab.datasets import SwinCocoMetric
from swin_det.structures.mask_tensor import MaskTensor
from swin_det.structures.masks import RLEMasks
from tests.data.helpers import CLASSES, build_coco, encode_polygons, evaluate_entries, write_json

METRIC_TYPES = ["bbox", "segm"]


def build_data_samples(content, results, ids):
    """Return the data samples of a detector that predicts `results`, with encoded masks."""
    samples = []
    for image in content["images"]:
        instances = [item for item in results if item["image_id"] == image["id"]]
        boxes = torch.tensor([item["bbox"] for item in instances], dtype=torch.float32).reshape(
            -1, 4
        )
        predictions = dict(
            bboxes=torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1),
            scores=torch.tensor([item["score"] for item in instances]),
            labels=torch.tensor([ids.index(item["category_id"]) for item in instances], dtype=int),
            masks=[item["segmentation"] for item in instances],
        )
        shape = (image["height"], image["width"])
        samples.append(dict(img_id=image["id"], ori_shape=shape, pred_instances=predictions))
    return samples


def run_metric(metric, samples, classes=CLASSES):
    metric.dataset_meta = dict(classes=classes)
    metric.process(None, copy.deepcopy(samples))
    return metric.evaluate(len(samples))


@pytest.fixture
def ann_file(tmp_path):
    return str(write_json(tmp_path / "ann_file.json", build_coco()))


def build_perfect_results(ids=(1, 2, 3)):
    content = build_coco()
    instances = [
        dict(a, score=1.0, segmentation=encode_polygons(a["segmentation"]))
        for a in content["annotations"]
    ]
    return build_data_samples(content, instances, ids)


@pytest.mark.parametrize(
    "options",
    [
        dict(metric=METRIC_TYPES, classwise=True),
        dict(metric="proposal"),
        dict(metric="bbox", iou_thrs=torch.tensor([0.3, 0.75]).double().numpy()),
        dict(metric="segm", metric_items=["mAP", "AR@300", "AR_s@1000"]),
    ],
    ids=["classwise", "proposal", "iou_thrs", "metric_items"],
)
def test_metrics_match_coco_metric(options, real_data, tmp_path):
    directory = real_data / "coco_eval"
    content = json.loads((directory / "instances_val2014_100.json").read_text()) | {"info": {}}
    content["images"] = content["images"][:40]
    results = json.loads((directory / "instances_val2014_fakesegm100_results.json").read_text())
    for item in results:
        item["bbox"] = pycocotools.mask.toBbox(item["segmentation"]).tolist()
    samples = build_data_samples(content, results, [c["id"] for c in content["categories"]])
    file, classes = str(write_json(tmp_path / "a.json", content)), CocoDataset.METAINFO["classes"]
    reference = run_metric(CocoMetric(file, **options), samples, classes)
    actual = run_metric(SwinCocoMetric(file, **options), samples, classes)
    defined = {key: value for key, value in reference.items() if value == value}
    assert actual == pytest.approx(defined, abs=0.000501) and actual != defined


@pytest.mark.parametrize("variant", ["full", "compact"])
def test_masks_may_be_tensors(variant, ann_file):
    samples = build_perfect_results()
    for sample in samples:
        instances = sample["pred_instances"]
        runs = RLEMasks.from_rles(instances["masks"], *sample["ori_shape"])
        instances["masks"] = (
            torch.tensor(runs.to_dense()) if variant == "full" else MaskTensor(runs)
        )
    assert run_metric(SwinCocoMetric(ann_file, METRIC_TYPES), samples)["coco/segm_mAP"] == 1


def test_masks_are_encoded_off_the_calling_thread(ann_file, monkeypatch):
    threads, to_rles = set(), RLEMasks.to_rles
    monkeypatch.setattr(
        RLEMasks, "to_rles", lambda masks: threads.add(threading.get_ident()) or to_rles(masks)
    )
    metric = SwinCocoMetric(ann_file, METRIC_TYPES)
    metric.dataset_meta = dict(classes=CLASSES)
    for sample in build_perfect_results():
        instances = sample["pred_instances"]
        instances["masks"] = MaskTensor(
            RLEMasks.from_rles(instances["masks"], *sample["ori_shape"])
        )
        metric.process(None, [sample])
        instances["bboxes"].zero_()  # The model may reuse its output buffers.
    metrics = metric.evaluate(5)
    assert metrics["coco/bbox_mAP"] == metrics["coco/segm_mAP"] == 1
    assert len(threads) == 1 and threading.get_ident() not in threads
    assert metric.evaluation.get_settings() == {"max_dets": 100, "protocol": "coco"}


def test_repeated_image_counts_once(ann_file):
    first, second, *_ = build_perfect_results()
    metric = SwinCocoMetric(ann_file, METRIC_TYPES)
    assert run_metric(metric, [first, first, second])["coco/bbox_mAP"] == 1
    assert metric.evaluation.get_class_rows()[0]["instances"] == 2


def test_empty_predictions_score_zero(ann_file):
    metrics = run_metric(
        SwinCocoMetric(ann_file, METRIC_TYPES), build_data_samples(build_coco(), [], [])
    )
    assert metrics["coco/bbox_mAP"] == metrics["coco/segm_mAP"] == 0


def test_written_results_use_annotation_category_ids(ann_file, tmp_path):
    metric = SwinCocoMetric(
        ann_file, METRIC_TYPES, format_only=True, outfile_prefix=f"{tmp_path}/new/run"
    )
    assert run_metric(metric, build_perfect_results(ids=(3, 2, 1)), CLASSES[::-1]) == {}
    for metric_type in METRIC_TYPES:
        results = json.loads((tmp_path / f"new/run.{metric_type}.json").read_text())
        assert evaluate_entries(ann_file, results, tmp_path)[f"coco/{metric_type}_mAP"] == 1


def test_annotations_without_masks_evaluate_boxes_only(tmp_path):
    content = build_coco()
    for item in content["annotations"]:
        del item["segmentation"]
    metrics = run_metric(
        SwinCocoMetric(write_json(tmp_path / "a.json", content), METRIC_TYPES),
        build_perfect_results(),
    )
    assert metrics["coco/bbox_mAP"] == 1 and "coco/segm_mAP" not in metrics


def test_invalid_arguments_raise(ann_file):
    with pytest.raises(ConfigError, match="Did you mean 'segm'"):
        SwinCocoMetric(ann_file, "seg")
    with pytest.raises(DatasetError, match="same ann_file"):
        run_metric(SwinCocoMetric(ann_file), [dict(build_perfect_results()[0], img_id=77)])
