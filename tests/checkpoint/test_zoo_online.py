"""The published "coco" file. Opt in with SWIN_DET_TEST_ONLINE=1: it needs internet access."""

import os

import pytest

import swin_det


@pytest.mark.slow
@pytest.mark.skipif(
    os.environ.get("SWIN_DET_TEST_ONLINE") != "1", reason="SWIN_DET_TEST_ONLINE is not 1"
)
def test_published_detector_scores_near_its_published_ap(real_data, tmp_path, monkeypatch):
    monkeypatch.delenv("SWIN_DET_MIRROR", raising=False)
    result = swin_det.test(
        "mask_rcnn_swin_t_3x.py", "coco", real_data / "tiny_coco", work_dir=tmp_path
    )
    # The published 0.460 and 0.416 are for 5,000 images. The margin allows for a sample of 50.
    assert result.metrics["coco/bbox_mAP"] > 0.40
    assert result.metrics["coco/segm_mAP"] > 0.35
