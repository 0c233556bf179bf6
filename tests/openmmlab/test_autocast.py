"""Stock heads give float32 geometry under autocast, in inference and in training."""

import copy

import pytest
import torch
from mmdet.testing import demo_mm_inputs

from swin_det.openmmlab.autocast import keep_geometry_in_float32
from tests.checkpoint.narrow_detectors import build_detector, build_narrow_config, load_stock_config

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
IMAGE_SHAPE = (3, 32, 1344)  # bfloat16 rounds coordinates above 1024 to multiples of 8.


def set_constant_output(layer, values):
    """The values must be exact in 16 bits, so that only the geometry can differ."""
    layer.weight.data.zero_()
    layer.bias.data.copy_(torch.as_tensor(values).repeat(len(layer.bias) // len(values)))


def run_model(model, mode, dtype=None):
    data = demo_mm_inputs(1, IMAGE_SHAPE, [20], num_classes=2, with_mask=True)
    sample = data["data_samples"][0]
    sample.set_metainfo(dict(scale_factor=(1.0, 1.0)))
    del sample.ignored_instances
    torch.manual_seed(0)
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype is not None):
        return model(**model.data_preprocessor(data), mode=mode)


def assert_geometry_matches_float32(model, dtype):
    expected_boxes = run_model(model, "predict")[0].pred_instances.bboxes
    expected_losses = model.parse_losses(run_model(model, "loss"))[1]
    keep_geometry_in_float32(model)
    model = copy.deepcopy(model)  # As EMA does. The copy must not call the original's methods.
    assert expected_boxes.max() > 1024
    boxes = run_model(model, "predict", dtype)[0].pred_instances.bboxes
    torch.testing.assert_close(boxes, expected_boxes, rtol=0, atol=1e-3)
    losses = model.parse_losses(run_model(model, "loss", dtype))[1]
    torch.testing.assert_close(losses, expected_losses)


def test_retinanet(dtype):
    config = build_narrow_config(load_stock_config("swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py"))
    config.model.neck.in_channels = [16, 32, 64]
    config.model.test_cfg.max_per_img = 1000
    model = build_detector(config)
    set_constant_output(model.bbox_head.retina_cls, [3.0] + [-9.0] * 26)
    set_constant_output(model.bbox_head.retina_reg, [0.125, 0, -2, -2])
    assert_geometry_matches_float32(model, dtype)


def test_mask_rcnn(dtype):
    config = build_narrow_config(load_stock_config())
    config.model.test_cfg.rcnn.max_per_img = 60
    config.model.train_cfg.rcnn.sampler.num = 16
    model = build_detector(config)
    set_constant_output(model.rpn_head.rpn_cls, [1.0, 0, -1])
    set_constant_output(model.rpn_head.rpn_reg, [0.125, 0, -0.5, -0.5])
    set_constant_output(model.roi_head.bbox_head.fc_cls, [2.0, -4, -4, 0])
    set_constant_output(model.roi_head.bbox_head.fc_reg, [0.5, 0, -1, -1])
    set_constant_output(model.roi_head.mask_head.conv_logits, [1.0])
    assert_geometry_matches_float32(model, dtype)


def test_roi_extractor_samples_at_float32_coordinates(dtype):
    model = build_detector(build_narrow_config(load_stock_config()))
    keep_geometry_in_float32(model)
    features = [torch.rand(1, 16, 8, 336 >> level).to(dtype) for level in range(4)]
    rois = torch.tensor([[0, 1301.3, 1, 1310.6, 9]])
    expected = model.roi_head.bbox_roi_extractor([feature.float() for feature in features], rois)
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(model.roi_head.bbox_roi_extractor(features, rois), expected)


def test_detr_decodes_inside_forward_in_float32(dtype):
    from mmdet.models import DETRHead

    head = DETRHead(num_classes=2, embed_dims=8, loss_cls=dict(type="CrossEntropyLoss"))
    set_constant_output(head.fc_reg, [1.5, 0.25, -2, -3])
    keep_geometry_in_float32(head)
    with torch.autocast("cpu", dtype):
        _, boxes = head(torch.rand(1, 1, 1, 8))
    torch.testing.assert_close(boxes.flatten(), torch.tensor([1.5, 0.25, -2, -3]).sigmoid())
