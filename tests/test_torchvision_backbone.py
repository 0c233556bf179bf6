"""torchvision's detectors train and predict on the backbone."""

import pytest
import torch
from torchvision.models.detection import FasterRCNN, MaskRCNN, RetinaNet
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from swin_det import SwinBackbone
from swin_det.torchvision_backbone import build_torchvision_backbone
from tests.models.helpers import NARROW, make_images

RCNN_OPTIONS = dict(
    rpn_post_nms_top_n_train=16,
    rpn_post_nms_top_n_test=16,
    box_score_thresh=0.0,
    box_detections_per_img=3,
)


@pytest.mark.parametrize(
    ("detector", "arch", "out_indices", "options"),
    [
        (MaskRCNN, "swin_t", None, RCNN_OPTIONS),
        (FasterRCNN, "swinv2_t", None, RCNN_OPTIONS),
        (RetinaNet, "swin_t", (1, 2, 3), dict(score_thresh=0.0, detections_per_img=3)),
    ],
)
def test_detector_trains_and_predicts(detector, arch, out_indices, options):
    torch.manual_seed(0)
    backbone = build_torchvision_backbone(arch, out_channels=8, out_indices=out_indices, **NARROW)
    model = detector(backbone, num_classes=3, min_size=96, max_size=128, **options)
    images = [torch.rand(3, 90, 120), torch.rand(3, 100, 75)]
    targets = []
    for image in images:
        masks = torch.zeros(1, *image.shape[1:], dtype=torch.uint8)
        masks[:, 20:60, 10:50] = 1
        boxes = torch.tensor([[10.0, 20, 50, 60]])
        targets.append(dict(boxes=boxes, labels=torch.tensor([1]), masks=masks))

    sum(model(images, targets).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in backbone.body.parameters())
    assert backbone.body.patch_embed.projection.weight.grad.any()

    with torch.no_grad():
        predictions = model.eval()(images)
    assert [len(prediction["boxes"]) for prediction in predictions] == [3, 3]
    if detector is MaskRCNN:
        assert predictions[1]["masks"].shape == (3, 1, 100, 75)


@pytest.mark.parametrize(
    ("options", "strides"),
    [
        ({}, {"0": 4, "1": 8, "2": 16, "3": 32, "pool": 64}),
        (dict(out_indices=(1, 2, 3)), {"0": 8, "1": 16, "2": 32, "p6": 64, "p7": 128}),
        (
            dict(out_indices=(1, 2, 3), extra_blocks=LastLevelMaxPool()),
            {"0": 8, "1": 16, "2": 32, "pool": 64},
        ),
    ],
)
def test_levels_have_torchvisions_names_and_strides(options, strides):
    backbone = build_torchvision_backbone(out_channels=8, **NARROW, **options)
    shapes = {name: x.shape[1:] for name, x in backbone(make_images(1, 3, 128, 256)).items()}
    assert shapes == {name: (8, 128 // n, 256 // n) for name, n in strides.items()}


def test_pretrained_weights_are_loaded(tmp_path):
    expected = SwinBackbone(**NARROW).state_dict()
    torch.save(expected, tmp_path / "weights.pth")
    backbone = build_torchvision_backbone(pretrained=tmp_path / "weights.pth", **NARROW)
    torch.testing.assert_close(backbone.body.state_dict(), expected)
