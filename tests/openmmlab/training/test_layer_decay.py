import pytest
from mmengine import DefaultScope
from mmengine.optim import build_optim_wrapper
from torch import nn

from swin_det.errors import ConfigError
from swin_det.openmmlab.config.load import load_config
from tests.checkpoint.narrow_detectors import build_detector, build_narrow_config, load_stock_config


def build_groups(model, decay_rate):
    config = load_config("mask_rcnn_swin_t.py").optim_wrapper
    config.constructor, config.paramwise_cfg.decay_rate = "SwinLayerDecayConstructor", decay_rate
    with DefaultScope.overwrite_default_scope("mmdet"):
        groups = build_optim_wrapper(model, config).optimizer.param_groups
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {names[group["params"][0]]: group for group in groups}


@pytest.mark.parametrize("is_stock", [False, True])
def test_learning_rate_halves_with_each_layer(is_stock):
    config = build_narrow_config(load_stock_config() if is_stock else "mask_rcnn_swin_t.py")
    config.model.backbone.depths = (2, 2, 4, 2)
    model = build_detector(config)
    groups = build_groups(model, 0.5)
    assert len(groups) == len(list(model.parameters()))
    expected_exponents = {
        "backbone.patch_embed.projection.weight": 11,
        "backbone.stages.0.blocks.0.norm1.weight": 10,
        "backbone.stages.0.blocks.1.norm1.weight": 9,
        "backbone.stages.0.downsample.reduction.weight": 9,
        "backbone.stages.2.blocks.3.attn.w_msa.qkv.weight": 3,
        "backbone.stages.3.blocks.1.norm2.bias": 1,
        "backbone.norm0.weight": 0,
        "rpn_head.rpn_conv.weight": 0,
    }
    for name, exponent in expected_exponents.items():
        assert groups[name]["lr"] == 1e-4 * 0.5**exponent
        assert groups[name]["weight_decay"] == (0 if "norm" in name else 0.05)


@pytest.mark.parametrize("decay_rate", [None, 0, 1.5, "0.9"])
def test_invalid_decay_rate_raises(decay_rate):
    with pytest.raises(ConfigError, match="decay_rate must be in"):
        build_groups(nn.Linear(1, 1), decay_rate)


def test_other_backbone_raises():
    with pytest.raises(ConfigError, match="needs a SwinBackbone"):
        build_groups(nn.Linear(1, 1), 0.9)
