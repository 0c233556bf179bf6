"""Whole detectors pass between stock mmdet, the authors' layout and us."""

import numpy as np
import pytest
import torch

from swin_det.checkpoint import load_detector, read_checkpoint
from swin_det.errors import CheckpointError
from tests.checkpoint.helpers import (
    assert_close,
    build_timm_classifier,
    save_checkpoint,
    to_original_layout,
)
from tests.checkpoint.narrow_detectors import (
    NAMES,
    build_detector,
    build_narrow_config,
    load_stock_config,
    save_as_stock_runner,
)

OURS = "mask_rcnn_swin_t.py"


def run_inference(model, config):
    from mmdet.apis import inference_detector
    from mmengine import DefaultScope

    model.cfg = config
    image = np.random.default_rng(0).integers(0, 256, (75, 101, 3), np.uint8)
    with DefaultScope.overwrite_default_scope("mmdet"):
        return inference_detector(model, image).pred_instances


def assert_same_detections(actual, reference):
    assert len(reference) > 0 and reference.masks.any()
    assert torch.equal(actual.labels, reference.labels)
    assert_close(actual.scores, reference.scores)
    torch.testing.assert_close(actual.bboxes, reference.bboxes, rtol=0, atol=0.01)
    assert (actual.masks != reference.masks).float().mean() < 1e-4


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    config = build_narrow_config(load_stock_config())
    model = build_detector(config)
    path = save_as_stock_runner(model, tmp_path_factory.mktemp("stock"))
    return model, path, run_inference(model, config)


def test_stock_checkpoint_gives_same_detections(stock):
    _, path, expected = stock
    checkpoint = read_checkpoint(path)
    assert checkpoint["meta"]["dataset_meta"]["classes"] == NAMES
    actual = build_detector(config := build_narrow_config(OURS), seed=1)
    load_detector(actual, checkpoint, finetune=False)
    assert_same_detections(run_inference(actual, config), expected)


def test_our_weights_give_the_same_detections_in_stock_mmdet():
    actual = build_detector(config := build_narrow_config(OURS), seed=2)
    reference = build_detector(reference_config := build_narrow_config(load_stock_config()))
    reference.load_state_dict(actual.state_dict(), strict=True)
    assert_same_detections(
        run_inference(actual, config), run_inference(reference, reference_config)
    )


@pytest.mark.parametrize("name", [OURS, "cascade_mask_rcnn_swin_t_3x.py"])
def test_authors_detectors_load_as_mmdets_converter_reads_them(name, tmp_path):
    config = build_narrow_config(name)
    expected = build_detector(config)
    from mmdet.models.backbones.swin import swin_converter

    reference = to_original_layout(
        build_timm_classifier(window_size=7, img_size=224, num_classes=0)
    )
    reference = {k: v for k, v in reference.items() if not k.startswith("norm") and "mask" not in k}
    reference |= {k: v for k, v in expected.backbone.state_dict().items() if k.startswith("norm")}
    head_state = {k: v for k, v in expected.state_dict().items() if not k.startswith("backbone.")}
    expected.load_state_dict(swin_converter(reference) | head_state, strict=True)
    weights = {f"backbone.{key}": value for key, value in reference.items()} | head_state
    content = {
        "meta": {"CLASSES": NAMES},
        "state_dict": {f"module.{k}": weights[k] for k in weights},
    }
    actual = build_detector(config, seed=1)
    load_detector(actual, save_checkpoint(content, tmp_path / "w.pth"), finetune=False)
    torch.testing.assert_close(
        dict(actual.state_dict()), dict(expected.state_dict()), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        (OURS, {"fc_cls", "fc_reg", "conv_logits"}),
        ("cascade_mask_rcnn_swinv2_t_3x.py", {"fc_cls", "fc_reg", "conv_logits"}),
        ("retinanet_swin_t.py", {"retina_cls"}),
    ],
)
def test_other_class_count_initializes_only_class_layers(name, layers, info_log):
    reference, actual = (
        build_detector(build_narrow_config(name, 3)).state_dict(),
        build_detector(build_narrow_config(name, 5), seed=1),
    )
    with pytest.raises(CheckpointError, match=r"trained for (3|another number of) classes"):
        load_detector(actual, {"state_dict": reference}, finetune=False)
    load_detector(actual, {"state_dict": reference}, finetune=True)
    differing = [
        k for k, value in actual.state_dict().items() if not torch.equal(value, reference[k])
    ]
    assert {key.split(".")[-2] for key in differing} == layers
    initialized = info_log.messages[-1].partition("Newly initialized: ")[2].rstrip(".").split(", ")
    assert set(initialized) == {key.rpartition(".")[0] for key in differing}


def test_mask_head_may_be_unused_but_not_missing(stock, info_log):
    boxes_only = build_detector(build_narrow_config("faster_rcnn_swin_t.py"), seed=1)
    load_detector(boxes_only, stock[1], finetune=False)
    assert info_log.messages[-1].endswith("Not used: roi_head.mask_head.")
    with pytest.raises(CheckpointError, match=r"missing: roi_head\.mask_head"):
        load_detector(
            build_detector(build_narrow_config(OURS)),
            boxes_only.state_dict(),
            finetune=False,
        )


def test_classifier_is_not_a_detector(stock):
    with pytest.raises(CheckpointError, match=r"model\.backbone\.pretrained=FILE"):
        load_detector(stock[0], build_timm_classifier().state_dict(), finetune=True)


def test_detector_serves_as_a_backbones_weights(stock):
    config = build_narrow_config(OURS)
    config.model.backbone.pretrained = str(stock[1])
    backbone = build_detector(config, seed=1).backbone
    backbone.init_weights()
    torch.testing.assert_close(dict(backbone.state_dict()), dict(stock[0].backbone.state_dict()))
