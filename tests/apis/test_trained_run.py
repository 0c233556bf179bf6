"""What `swin-det train` really writes, in `predict` and in stock mmdet."""

import json

import numpy as np
import pytest
from mmengine import Config, DefaultScope

from swin_det import Detector
from swin_det.checkpoint import find_checkpoint
from swin_det.cli import main
from tests.openmmlab.training.helpers import Project, load_checkpoint, read_scores
from tools.benchmarks.stock import build_stock_config


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("project"))
    project.train("--epochs", 12, "--cfg-options", "train_cfg.val_interval=12").assert_success()
    return project


def test_predict_scores_the_ap_of_training(project, capsys):
    images, out = sorted(project.data.glob("images/val_*")), project.root / "out"
    assert main(["predict", str(project.work_dir), *map(str, images), "--out", str(out)]) == 0
    capsys.readouterr()
    files = project.data / "val.json", out / "predictions.json"
    assert main(["evaluate", *map(str, files), "--json"]) == 0
    actual, expected = json.loads(capsys.readouterr().out), read_scores(project.work_dir)
    for key in ("coco/bbox_mAP", "coco/segm_mAP"):
        assert actual[key] == pytest.approx(expected[key], abs=1e-6) and actual[key] > 0


def test_stock_mmdet_loads_checkpoint_and_matches(project):
    from mmdet.apis import inference_detector
    from mmdet.registry import MODELS

    checkpoint, image = (
        load_checkpoint(find_checkpoint(project.work_dir)),
        str(project.data / "images/val_1.png"),
    )
    settings = checkpoint["meta"]["config"]
    resize = settings["test_dataloader"]["dataset"]["pipeline"][1]
    pipeline = [dict(type="LoadImageFromFile"), resize, dict(type="PackDetInputs")]
    loader = dict(dataset=dict(pipeline=pipeline))
    config = Config(dict(model=build_stock_config(settings["model"]), test_dataloader=loader))
    with DefaultScope.overwrite_default_scope("mmdet"):
        stock = MODELS.build(config.model)
        assert not any("swin_det" in type(module).__module__ for module in stock.modules())
        stock.load_state_dict(checkpoint["state_dict"], strict=True)
        stock.cfg = config
        stock.eval()
        expected = inference_detector(stock, image).pred_instances
    detections = Detector(project.work_dir, device="cpu")(image)
    assert len(detections) > 0
    np.testing.assert_allclose(detections.boxes, expected.bboxes, atol=0.01)
    np.testing.assert_allclose(detections.scores, expected.scores, atol=1e-4)
