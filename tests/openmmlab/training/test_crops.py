"""Training on crops, evaluating in tiles, and what the checkpoint records for prediction."""

import json

import numpy as np
import pytest
from mmdet.structures.bbox import HorizontalBoxes

from swin_det import Detector
from swin_det.apis.predict import predict
from swin_det.checkpoint import find_checkpoint
from swin_det.data.discovery import find_evaluation_source
from swin_det.evaluation import evaluate_results
from swin_det.openmmlab.config.tree import find_transforms
from swin_det.openmmlab.datasets import SwinObjectCrop
from tests.openmmlab.training.helpers import Project, load_checkpoint, read_metrics
from tests.openmmlab.training.test_resolve import COCO, FINETUNE, resolve

AERIAL = dict(long_side=4000, small_object_ratio=0.01, max_instances=3000, sample_count=10)


def test_small_objects_in_large_images_train_on_crops():
    config = resolve(FINETUNE, data=AERIAL)
    assert (config["tile_size"], config["training_scale"]) == (480, 0.8)  # 40 pixels become 32.
    assert find_transforms(config, "SwinObjectCrop") == [dict(type="SwinObjectCrop", size=480)]
    assert config["train_dataloader"]["dataset"]["times"] == 16
    assert config["model"]["train_cfg"]["rpn_proposal"]["max_per_img"] < 3000


@pytest.mark.parametrize(
    ("name", "data", "flags", "training_scale"),
    [
        (FINETUNE, dict(long_side=800), {}, 0.48),
        (FINETUNE, AERIAL, dict(image_size=1000), 0.25),
        (FINETUNE, AERIAL, dict(cfg_options=dict(tile_size=0)), 0.3333),
        (COCO, AERIAL, {}, 0.2667),
    ],
)
def test_other_runs_train_on_whole_images(name, data, flags, training_scale):
    config = resolve(name, data=data, **flags)
    assert not config.get("tile_size") and not find_transforms(config, "SwinObjectCrop")
    assert config["training_scale"] == pytest.approx(training_scale, abs=2e-4)


def test_crop_finds_the_only_object():
    np.random.seed(0)
    image, crop = np.zeros((300, 2000, 3), np.uint8), SwinObjectCrop(64, object_probability=1)
    for _ in range(20):
        boxes = HorizontalBoxes(np.array([[1500, 20, 1510, 30]], np.float32))
        result = crop(dict(img=image, gt_bboxes=boxes, gt_bboxes_labels=np.zeros(1, int)))
        assert result["img"].shape == (64, 64, 3) and len(result["gt_bboxes"]) == 1


def test_predict_repeats_a_tiled_validation(tmp_path):
    project, options = Project(tmp_path), ("train_cfg.val_interval=10", "tile_size=48")
    project.train("--epochs", 10, "--cfg-options", *options).assert_success()
    metrics, meta = (
        read_metrics(project.work_dir),
        load_checkpoint(find_checkpoint(project.work_dir))["meta"],
    )
    detector = Detector(project.work_dir, device="cpu")
    assert detector.tile_size == meta["config"]["tile_size"] == 48
    assert detector.best_threshold == metrics["best_f1"]["score_threshold"]

    detector.predictor.confident_score = 0.5  # as in validation, which has no threshold yet
    path = predict(detector, project.data.glob("images/val_*"), tmp_path / "out").results_path
    evaluation, _ = evaluate_results(find_evaluation_source(project.data / "val.json"), path)
    assert len(json.loads(path.read_text())) > 0
    for name in ("bbox_mAP", "segm_mAP"):
        assert (
            0 < evaluation.get_metrics()[name] == pytest.approx(metrics[f"coco/{name}"], abs=1e-6)
        )
