"""When the registered backbone reads its pretrained weights, and which."""

import numpy as np
import pytest
import torch
from mmengine.logging import MMLogger

import swin_det
from swin_det.errors import ConfigError
from swin_det.openmmlab.config.load import load_config
from tests.openmmlab import detectors
from tests.reference import randomize_parameters


def registered(**options):
    return detectors.build_model(dict(type="SwinBackbone", **detectors.NARROW, **options))


def pretrained(checkpoint, **options):
    return dict(type="Pretrained", checkpoint=checkpoint, **options)


@pytest.fixture
def weights(tmp_path):
    path = tmp_path / "weights.pth"
    torch.save(randomize_parameters(swin_det.SwinBackbone(**detectors.NARROW)).state_dict(), path)
    return path


@pytest.mark.parametrize(
    "options",
    [
        lambda path: dict(pretrained=path),
        lambda path: dict(init_cfg=pretrained(path), convert_weights=True),
        lambda path: dict(init_cfg=[pretrained(path, prefix="backbone.")]),
        lambda path: dict(init_cfg=pretrained(path), pretrained="imagenet"),
    ],
)
def test_weights_are_read_once_in_init_weights(weights, options):
    backbone, expected = registered(**options(str(weights))), torch.load(weights)
    assert not torch.equal(backbone.norm0.weight, expected["norm0.weight"])
    backbone.init_weights()
    weights.unlink()
    backbone.init_weights()
    torch.testing.assert_close(backbone.state_dict(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(pretrained="a.pth", init_cfg=pretrained("b.pth")), "two sources.*a.pth.*b.pth"),
        (dict(init_cfg=dict(type="Kaiming", layer="Linear")), "must be dict"),
        (dict(init_cfg=pretrained("a.pth", prefix="teacher.")), "prefix 'teacher.'"),
    ],
)
def test_unclear_sources_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        registered(**options)


def test_a_foreign_launchers_log_says_what_was_loaded_and_which_attention_runs(weights, tmp_path):
    MMLogger.get_instance("foreign launcher", log_file=str(tmp_path / "run.log"))
    registered(pretrained=str(weights)).init_weights()
    log = (tmp_path / "run.log").read_text()
    assert log.count(f"from {weights}") == 1
    assert "Window attention on cpu: portable" in log


def test_mmdets_inference_functions_never_read_pretrained_weights(tmp_path):
    from mmdet.apis import DetInferencer, inference_detector, init_detector

    config = load_config("mask_rcnn_swin_t.py")
    config.model.backbone.update(detectors.NARROW, pretrained=str(tmp_path / "not there.pth"))
    config.model.test_cfg.rpn.max_per_img = 4
    config.model.test_cfg.rcnn.update(score_thr=0.0, max_per_img=3)
    config.test_dataloader.dataset.pipeline[1].scale = (64, 64)
    saved = str(tmp_path / "detector.pth")
    meta = dict(dataset_meta=dict(classes=[str(label) for label in range(80)]))
    torch.save(
        dict(state_dict=detectors.build_initialized_model(config).state_dict(), meta=meta), saved
    )
    config.dump(tmp_path / "config.py")
    image = np.random.default_rng(0).integers(0, 255, (48, 64, 3), dtype=np.uint8)

    model = init_detector(tmp_path / "config.py", saved, device="cpu")
    scores = inference_detector(model, image).pred_instances.scores.tolist()
    inferencer = DetInferencer(str(tmp_path / "config.py"), saved, device="cpu")
    (prediction,) = inferencer(image, return_vis=True)["predictions"]

    assert len(scores) == 3
    assert prediction["scores"] == pytest.approx(scores)
