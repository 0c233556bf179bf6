"""In mmdet's own Swin configs, changing the backbone's type is the only edit."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch

from tests.openmmlab import detectors
from tests.reference import randomize_parameters

CONFIGS = [
    "swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py",
    "swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py",
    "dino/dino-5scale_swin-l_8xb2-12e_coco.py",
    "mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco.py",
    "rtmdet/rtmdet_l_swin_b_4xb32-100e_coco.py",
]
SLOW_CONFIGS = [
    "ddq/ddq-detr-4scale_swinl_8xb2-30e_coco.py",
    "dyhead/atss_swin-l-p4-w12_fpn_dyhead_ms-2x_coco.py",
    "mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco-panoptic.py",
    "maskformer/maskformer_swin-l-p4-w12_64xb1-ms-300e_coco.py",
    "rtmdet/rtmdet_l_swin_b_p6_4xb16-100e_coco.py",
    "v3det/cascade_rcnn_swinb_fpn_8x4_sample1e-3_mstrain_v3det_2x.py",
    "v3det/deformable-detr-refine-twostage_swin_16xb2_sample1e-3_v3det_50e.py",
    "v3det/dino-4scale_swin_16xb1_sample1e-3_v3det_36e.py",
    "v3det/faster_rcnn_swinb_fpn_8x4_sample1e-3_mstrain_v3det_2x.py",
]


def reduce_depth(model):
    """Fewer repeated layers and classes, which changes no width and no kind of parameter."""
    model.backbone.depths = [min(depth, 2) for depth in model.backbone.depths]
    for part in ("encoder", "decoder"):
        model.get(part, {}).update(num_layers=2)
    heads = model.get("roi_head", {}).get("bbox_head", [])
    for head in heads if isinstance(heads, list) else [heads]:
        head.num_classes = min(head.num_classes, 80)  # V3Det has 13,204.
        if "num_classes" in head.loss_cls:
            head.loss_cls.num_classes = head.num_classes


def make_sample(config, side):
    panoptic = config.model.test_cfg.get("panoptic_on", False)
    masks = panoptic or "segm" in config.val_evaluator.metric
    return detectors.make_batch(side, side, samples=1, with_mask=masks, with_semantic=panoptic)


def check_drop_in(stock_config, side=128):
    test_settings = stock_config.model.test_cfg
    test_settings.get("rcnn", test_settings).update(score_thr=0.0, max_per_img=5)
    test_settings.get("rpn", {}).update(max_per_img=50)
    stock_config.model.data_preprocessor.batch_augments = None  # Padding to 1024×1024 is slow.
    config = copy.deepcopy(stock_config)
    config.model.backbone.type = "SwinBackbone"
    ours, stock = (
        detectors.build_initialized_model(config),
        detectors.build_model(stock_config.model),
    )
    data = make_sample(config, side)

    settings = detectors.get_parameter_settings(ours, config)
    assert settings == detectors.get_parameter_settings(stock, stock_config)
    detectors.assert_trains_and_predicts(copy.deepcopy(ours), config, data)
    detectors.assert_same_losses(ours, stock, data)


@pytest.mark.parametrize("name", CONFIGS)
def test_same_losses_learning_rates_and_weight_decay(name):
    config = detectors.load_mmdet_config(name)
    reduce_depth(config.model)
    check_drop_in(config)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_same_at_full_depth(name):
    check_drop_in(detectors.load_mmdet_config(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW_CONFIGS)
def test_same_in_further_detectors(name):
    config = detectors.load_mmdet_config(name)
    reduce_depth(config.model)
    check_drop_in(config, side=256)


@pytest.mark.slow
def test_every_swin_config_builds_a_backbone_with_the_same_parameters():
    directory = detectors.MMDET_FILES / "configs"
    names = [path.relative_to(directory) for path in directory.rglob("*swin*.py")]
    backbones = {
        str(b): b for name in names for b in [detectors.load_mmdet_config(name).model.backbone]
    }
    assert len(backbones) > 20
    for stock in backbones.values():
        ours = get_parameter_shapes({**stock, "type": "SwinBackbone"})
        assert ours == get_parameter_shapes(stock), stock


def get_parameter_shapes(config):
    with torch.device("meta"), mock.patch("torch.linspace", partial(torch.linspace, device="cpu")):
        return {
            name: tensor.shape
            for name, tensor in detectors.build_model(config).state_dict().items()
        }


def test_extra_stage_is_initialized_and_logged(tmp_path, caplog):
    four_stages = randomize_parameters(
        detectors.build_model(dict(type="SwinTransformer", **detectors.NARROW))
    )
    torch.save(four_stages.state_dict(), tmp_path / "four.pth")
    config = detectors.load_mmdet_config(
        "rtmdet/rtmdet_l_swin_b_p6_4xb16-100e_coco.py"
    ).model.backbone
    config.update(type="SwinBackbone", embed_dims=8, window_size=7)
    config.update(depths=(2, 2, 2, 2, 1), num_heads=(1, 1, 2, 2, 2))
    config.init_cfg.checkpoint = str(tmp_path / "four.pth")
    backbone = detectors.build_model(config)
    initial_state = copy.deepcopy(backbone.stages[4].state_dict())

    backbone.init_weights()

    loaded = backbone.stages[3].blocks.state_dict()
    torch.testing.assert_close(loaded, four_stages.stages[3].blocks.state_dict())
    torch.testing.assert_close(backbone.stages[4].state_dict(), initial_state)
    assert "Newly initialized" in caplog.text
