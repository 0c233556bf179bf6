"""The published Swin-T, from both of its repositories, against timm on images."""

import pytest
import timm
import torch
from PIL import Image

from swin_det.models import SwinClassifier

TIMM_NAME = "swin_tiny_patch4_window7_224.ms_in1k"


@pytest.fixture(scope="module")
def reference(real_data):
    model = timm.create_model(TIMM_NAME, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted((real_data / "tiny_coco").rglob("*.jpg"))[:4]
    images = torch.stack([prepare(Image.open(file).convert("RGB")) for file in files])
    with torch.no_grad():
        return images, model(images)


@pytest.mark.parametrize("source", ["imagenet", "microsoft/swin-tiny-patch4-window7-224"])
def test_logits_match_timm(source, reference):
    images, expected = reference
    with torch.no_grad():
        logits = SwinClassifier("swin_t", pretrained=source).eval()(images)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
