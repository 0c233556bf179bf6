"""Predicting, testing and fine-tuning with a narrow substitute for the zoo's "coco"."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import swin_det
from swin_det.cli import main
from swin_det.data.annotations import SPLIT_VERSION
from swin_det.errors import ConfigError
from swin_det.model_zoo import ARCHITECTURES
from swin_det.openmmlab.config import stored
from swin_det.openmmlab.config.options import EvalOptions, HardwareInfo, to_dataset_options
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.training.initial_weights import resolve_initial_weights
from swin_det.openmmlab.training.plan import plan_testing
from tests.checkpoint.helpers import SHAPE
from tests.checkpoint.narrow_detectors import build_detector, build_narrow_config
from tests.openmmlab.training.helpers import load_checkpoint, write_dataset

CLASSES = ("blue", "green", "red")
FINETUNE_CONFIG = """
_base_ = "swin_det::finetune.py"
model = dict(
    neck=dict(out_channels=16),
    rpn_head=dict(in_channels=16, feat_channels=16),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=16),
        bbox_head=dict(in_channels=16, fc_out_channels=32),
        mask_roi_extractor=dict(out_channels=16),
        mask_head=dict(in_channels=16, conv_out_channels=16),
    ),
)
"""


@pytest.fixture
def coco_weights(publish_as_coco, tmp_path, monkeypatch):
    """Publish a narrow detector with mmdet 2's `meta`, and make "swin_t" as narrow."""
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "data", train=2, val=1)
    Path("child.py").write_text(FINETUNE_CONFIG)
    config = build_narrow_config("mask_rcnn_swin_t_3x.py")
    config.dump("published.py")
    monkeypatch.setattr(stored, "config_path", lambda name: "published.py")
    monkeypatch.setitem(ARCHITECTURES, "swin_t", replace(ARCHITECTURES["swin_t"], **SHAPE))
    state_dict = build_detector(config).state_dict()
    publish_as_coco(dict(meta=dict(CLASSES=CLASSES, config="model = {}"), state_dict=state_dict))
    return state_dict


def resolve_weights(name="finetune.py", cfg_options=None):
    source = LoadedConfig.load(name).with_options(cfg_options or {})
    resolve_initial_weights(source.values, source, None)
    return source.values["load_from"], source.values.get("initial_weights")


def test_name_needs_no_config(coco_weights):
    torch.save(dict(meta=dict(CLASSES=CLASSES), state_dict=coco_weights), "copy.pth")
    expected = swin_det.Detector("copy.pth", "published.py")("data/images/val_0.png")
    actual = swin_det.Detector("coco")("data/images/val_0.png")
    assert len(actual) > 0 and actual.classes == CLASSES
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_array_equal(actual.scores, expected.scores)


@pytest.mark.slow
def test_commands_accept_a_name(coco_weights):
    assert main(["predict", "coco", "data/images/val_0.png", "--out", "results"]) == 0
    assert main(["test", "child.py", "coco", "--data", "data", "--work-dir", "scores"]) == 0
    assert main(["export", "coco", "coco.onnx"]) == 0
    for path in ("results/predictions.json", "scores/metrics.json", "coco.onnx"):
        assert Path(path).stat().st_size > 0


def test_testing_uses_the_published_size_and_the_latest_split(coco_weights):
    options = EvalOptions(dataset=to_dataset_options("data"))
    config = plan_testing(LoadedConfig.load("child.py"), "coco", options, HardwareInfo()).config
    dataset = config["test_dataloader"]["dataset"]
    assert dataset["pipeline"][1]["scale"] == (128, 96)
    assert dataset["metainfo"]["classes"] == list(CLASSES)
    assert dataset["split_version"] == SPLIT_VERSION
    assert dataset["pixel_format"]["strict"]
    assert config["model"]["test_cfg"]["rpn"]["max_per_img"] == 60


def test_finetuning_starts_from_coco_and_resuming_keeps_it(server, coco_weights, capsys):
    options = dict(image_size=64, batch_size=2, cfg_options={"optim_wrapper.optimizer.lr": 0.0})
    result = swin_det.train("child.py", "data", epochs=1, **options)
    actual = load_checkpoint(result.checkpoint)["state_dict"]
    for key in ("backbone.patch_embed.projection.weight", "rpn_head.rpn_conv.weight"):
        assert torch.equal(actual[key], coco_weights[key])
    key = "roi_head.bbox_head.fc_cls.weight"  # The rows are red, green and the background.
    assert torch.equal(actual[key], coco_weights[key][[2, 1, 3]])
    assert "detector coco-swin-t-3x" in capsys.readouterr().out

    next(Path("cache").rglob("*.pth")).unlink()
    result = swin_det.train("child.py", resume=True, epochs=2)
    assert "detector coco-swin-t-3x" in capsys.readouterr().out
    assert "detector coco-swin-t-3x" in result.report.read_text(encoding="utf-8")
    assert len(server.requests) == 1


def test_unreachable_host_falls_back_to_imagenet(disconnect_mirror, info_log):
    disconnect_mirror()
    description = "ImageNet backbone (coco-swin-s-3x could not be downloaded)"
    assert resolve_weights(cfg_options={"model.backbone.arch": "swin_s"}) == (None, description)
    assert "Starting from ImageNet weights" in info_log.text


def test_resumed_fallback_stays_on_imagenet(server):
    source = LoadedConfig.load("finetune.py")
    recorded = dict(load_from=None, initial_weights="ImageNet backbone (offline)")
    resolve_initial_weights(source.values, source, recorded)
    assert recorded.items() <= source.values.items() and server.requests == []


@pytest.mark.parametrize(
    ("name", "cfg_options", "expected"),
    [
        ("quickstart.py", {}, (None, "random")),
        ("mask_rcnn_swin_t.py", {}, (None, "ImageNet backbone")),
        ("finetune.py", {"model.backbone.pretrained": "imagenet"}, (None, "ImageNet backbone")),
        ("finetune.py", {"model.backbone.pretrained": None}, (None, "random")),
        ("finetune.py", {"model.backbone.pretrained": "/a/b.pth"}, (None, "backbone b.pth")),
        ("finetune.py", {"load_from": None}, (None, "ImageNet backbone")),
        ("finetune.py", {"load_from": "/a/b.pth"}, ("/a/b.pth", "detector b.pth")),
    ],
)
def test_explicit_weights_download_no_detector(server, name, cfg_options, expected):
    assert resolve_weights(name, cfg_options) == expected
    assert server.requests == []


@pytest.mark.parametrize(
    ("cfg_options", "expected"),
    [
        ({}, 1),
        ({"model.backbone.pretrained": None, "load_from": "a.pth"}, 1),
        ({"model.backbone.pretrained": None}, None),
        ({"pixel_format": dict(sample_type="float", value_range=[(0, 9)])}, None),
        ({"model.backbone.frozen_stages": 2}, 2),
        ({"freeze_first_stage": False}, None),
    ],
)
def test_only_a_pretrained_first_stage_is_frozen(cfg_options, expected):
    cfg_options = {"model.backbone.pretrained": "imagenet"} | cfg_options
    source = LoadedConfig.load("finetune.py").with_options(cfg_options)
    resolve_initial_weights(source.values, source, None)
    assert source.values["model"]["backbone"].get("frozen_stages") == expected


@pytest.mark.parametrize(("key", "value"), [("arch", "swinv2_t"), ("embed_dims", 192)])
def test_other_backbone_starts_from_imagenet(server, key, value):
    description = "ImageNet backbone (no COCO detector matches this model)"
    assert resolve_weights(cfg_options={f"model.backbone.{key}": value}) == (None, description)
    assert server.requests == []


def test_a_frozen_stage_is_never_kept_against_the_option():
    with pytest.raises(ConfigError, match="contradicts"):
        resolve_weights(
            cfg_options={"model.backbone.frozen_stages": 1, "freeze_first_stage": False}
        )
