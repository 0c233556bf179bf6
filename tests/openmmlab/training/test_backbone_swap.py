"""A config that was written for a ResNet either fits `SwinBackbone` or is refused."""

import pytest
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from swin_det.errors import ConfigError
from swin_det.openmmlab.config import validate
from swin_det.openmmlab.config.options import DatasetSummary, HardwareInfo, TrainOptions
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.resolve import resolve_train_config

CHILD = """
_base_ = "mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py"
model = dict(
    backbone=dict(_delete_=True, type="SwinBackbone", pretrained="imagenet"),
    neck=dict(in_channels="auto"),
)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    (path := tmp_path_factory.mktemp("swap") / "child.py").write_text(CHILD)
    return LoadedConfig.load(path)


def resolve(source, cfg_options=None, recorded=None):
    options, summary = TrainOptions(cfg_options=cfg_options or {}), DatasetSummary(sample_count=40)
    return resolve_train_config(source, options, summary, HardwareInfo(), recorded)


def test_imagenet_weights_replace_an_inherited_caffe_normalization(source):
    preprocessor = resolve(source)["model"]["data_preprocessor"]
    assert preprocessor["bgr_to_rgb"] is True
    assert [x / 255 for x in preprocessor["mean"]] == pytest.approx(IMAGENET_DEFAULT_MEAN)
    assert [x / 255 for x in preprocessor["std"]] == pytest.approx(IMAGENET_DEFAULT_STD)


def test_a_written_or_recorded_normalization_is_kept(source):
    written = resolve(source, {"model.data_preprocessor.bgr_to_rgb": False})
    for config in (written, resolve(source, recorded=written)):
        assert config["model"]["data_preprocessor"] == source.values["model"]["data_preprocessor"]


@pytest.mark.parametrize(
    ("cfg_options", "message"),
    [
        ({"model.neck.in_channels": [256, 512, 1024, 2048]}, "in_channels='auto'"),
        ({"model.backbone.out_indices": (1, 2, 3)}, "starts at 8.*stride of 16"),
    ],
)
def test_a_pyramid_that_contradicts_the_backbone_is_refused(source, cfg_options, message):
    with pytest.raises(ConfigError, match=message):
        resolve(source, cfg_options)


def test_a_data_root_without_effect_is_refused(source):
    validate.require_data_root_applied({"data_root": "other"}, source)
    resolved = source.with_options({"train_dataloader.dataset.data_root": "first"})
    with pytest.raises(ConfigError, match="has no effect"):
        validate.require_data_root_applied({"data_root": "other"}, resolved)
