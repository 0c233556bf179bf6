"""mmdet's inference API accepts swin-det configs and checkpoints, and downloads nothing."""

import socket

import numpy as np
import pytest
import torch
from PIL import Image

from swin_det.errors import CheckpointError
from tests.apis.helpers import generate_image
from tests.checkpoint.narrow_detectors import NAMES, build_narrow_config


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It went online."))
    monkeypatch.setattr("swin_det.checkpoint.load_pretrained", lambda *_: pytest.fail("Read."))


@pytest.fixture
def config(tmp_path):
    """As shipped: ImageNet weights, COCO's classes and size, and no dataset on disk."""
    build_narrow_config("finetune.py", classes=80, side=1333).dump(tmp_path / "config.py")
    return str(tmp_path / "config.py")


@pytest.fixture
def image_path(tmp_path):
    Image.fromarray(generate_image()).save(tmp_path / "a.png")
    return str(tmp_path / "a.png")


def test_init_detector_and_inference_detector(config, image_path, work_dir, detector):
    from mmdet.apis import inference_detector, init_detector

    model = init_detector(config, str(work_dir / "epoch_1.pth"), device="cpu")
    assert tuple(model.dataset_meta["classes"]) == NAMES
    expected = detector(image_path)
    for image in (image_path, generate_image()[..., ::-1].copy()):
        detections = inference_detector(model, image).pred_instances
        np.testing.assert_array_equal(detections.bboxes, expected.boxes)
        np.testing.assert_array_equal(detections.masks[0], expected.mask(0))


@pytest.mark.parametrize("with_config", [True, False])
def test_det_inferencer(with_config, config, image_path, work_dir, detector, tmp_path):
    from mmdet.apis import DetInferencer

    weights = str(work_dir / "epoch_1.pth")
    inferencer = DetInferencer(config if with_config else None, weights, "cpu", show_progress=False)
    (detections,) = inferencer(image_path, out_dir=str(tmp_path / "out"), no_save_pred=False)[
        "predictions"
    ]
    expected = detector(image_path)
    np.testing.assert_array_equal(detections["bboxes"], expected.boxes)
    assert detections["masks"] == expected.masks
    assert (tmp_path / "out" / "vis" / "a.png").exists()


def test_mismatched_checkpoint_raises(work_dir):
    from mmdet.apis import DetInferencer, init_detector

    config, weights = build_narrow_config("mask_rcnn_swinv2_t.py"), str(work_dir / "epoch_1.pth")
    for load in (init_detector, DetInferencer):
        with pytest.raises(CheckpointError, match="this file is a Swin V1"):
            load(config, weights, device="cpu")


@pytest.mark.parametrize("location", ["meta", "message_hub"])
def test_det_inferencer_never_executes_stored_config_text(location, tmp_path):
    from mmdet.apis import DetInferencer

    stored = dict(cfg=f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    content = stored if location == "meta" else dict(runtime_info=stored)
    torch.save({"state_dict": {"a.weight": torch.zeros(1)}, location: content}, tmp_path / "w.pth")
    with pytest.raises(CheckpointError, match="model=FILE"):
        DetInferencer(weights=str(tmp_path / "w.pth"), device="cpu")
    assert not (tmp_path / "marker").exists()


def test_init_detector_applies_cfg_options_after_the_checkpoints_settings(
    config, image_path, work_dir
):
    from mmdet.apis import inference_detector, init_detector

    options = {"model.test_cfg.rcnn.max_per_img": 2}
    model = init_detector(config, str(work_dir), device="cpu", cfg_options=options)
    assert len(inference_detector(model, image_path).pred_instances) == 2
