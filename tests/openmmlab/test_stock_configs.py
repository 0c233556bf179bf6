"""mmdet's configs for other backbones, once the backbone is swin-det's."""

import runpy
from pathlib import Path

import pytest
import torch
from mmengine.config import ConfigDict

from swin_det.errors import ConfigError
from swin_det.openmmlab.compat.extension import MissingOpError, is_stub_in_use, require_supplied_ops
from swin_det.openmmlab.config import validate
from swin_det.openmmlab.config.image_size import set_long_side
from swin_det.openmmlab.config.tree import find_transforms, get_by_path
from tests.openmmlab import detectors
from tests.openmmlab.training.helpers import Project

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools/check_mmdet_configs.py"))
QUICK_FAMILIES = ("reppoints", "ssd", "tood", "vfnet")
MISSING_OPS = dict(
    carafe="carafe", dcn="deform_roi_pool", dcnv2="deform_roi_pool", guided_anchoring="masked_conv"
)
needs_stub = pytest.mark.skipif(not is_stub_in_use(), reason="compiled mmcv is in use")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in QUICK_FAMILIES else pytest.mark.slow)
        for family in TOOL["list_families"]()
        if family not in MISSING_OPS
    ],
)
def test_family_trains_and_predicts(family):
    TOOL["check_config"](TOOL["select_config"](family))


@pytest.mark.slow
@pytest.mark.parametrize("family", TOOL["list_families"]())
def test_channel_check_accepts_stock_configs(family):
    model = detectors.load_mmdet_config(TOOL["select_config"](family)).to_dict()["model"]
    validate.require_testable({key: {} for key in validate.TEST_KEYS} | dict(model=model))


@needs_stub
@pytest.mark.parametrize(("family", "op_name"), MISSING_OPS.items())
def test_missing_op_is_named_without_running_the_model(family, op_name):
    model = detectors.load_mmdet_config(TOOL["select_config"](family)).to_dict()["model"]
    TOOL["adapt_model"](model)
    with torch.device("meta"):
        detector = detectors.build_model(ConfigDict(model))
    with pytest.raises(MissingOpError, match=rf"{op_name} \(in \w+\."):
        require_supplied_ops(detector)


@needs_stub
def test_training_stops_on_a_missing_op_before_any_step(tmp_path):
    project = Project(tmp_path, train=2, val=1)
    option = "model.roi_head.mask_roi_extractor.roi_layer.pool_mode=max"
    result = project.train("--cfg-options", option)
    result.assert_error("pool_mode='max' (in roi_head.mask_roi_extractor", "compiled mmcv")
    assert project.list_checkpoints() == []


@pytest.mark.parametrize("name", ["retinanet/retinanet_r50_fpn_1x", "rtmdet/rtmdet_l_8xb32-300e"])
def test_inherited_backbone_options_suggest_delete(name):
    backbone = detectors.load_mmdet_config(f"{name}_coco.py").model.backbone
    with pytest.raises(ConfigError, match="_delete_=True"):
        detectors.build_model(dict(backbone, type="SwinBackbone"))


def test_image_size_is_the_size_of_a_fixed_batch_padding():
    config = detectors.load_mmdet_config("mask2former/mask2former_r50_8xb2-lsj-50e_coco.py")
    config = config.to_dict()
    set_long_side(config, 128)
    assert get_by_path(config, "model.data_preprocessor.batch_augments.0.size") == (128, 128)
    resizes = find_transforms(config, "RandomResize", "Resize")
    assert [resize["scale"] for resize in resizes] == [(128, 128)] * 3
    assert find_transforms(config, "RandomCrop")[0]["crop_size"] == (128, 128)


def test_image_size_scales_batch_resizing():
    config = detectors.load_mmdet_config("yolox/yolox_s_8xb8-300e_coco.py").to_dict()
    set_long_side(config, 320)
    path = "model.data_preprocessor.batch_augments.0.random_size_range"
    assert get_by_path(config, path) == (240, 400)
