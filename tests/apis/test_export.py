"""The exported file, in ONNX Runtime, against Detector."""

import json
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from swin_det import Detector
from swin_det.apis.export_preprocess import resize_like_opencv
from swin_det.cli import main
from swin_det.errors import SwinDetError
from tests.apis.helpers import CATEGORY_IDS, generate_image, save_run
from tests.checkpoint.narrow_detectors import NAMES, build_narrow_config

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

SIZES = [(96, 128), (75, 101), (3, 5), (1, 1), (640, 97), (17, 900), (1501, 2003)]


def save_shallow_run(directory, name):
    """Tracing takes seconds for each block."""
    config = build_narrow_config(name)
    config.model.backbone.depths = (2, 1, 1, 1)
    config.model.test_cfg.get("rcnn", config.model.test_cfg).score_thr = 0.45
    return save_run(directory, config)


def run_export(run, *flags):
    assert main(["export", str(run), str(run / "model.onnx"), *flags]) == 0
    return onnxruntime.InferenceSession(run / "model.onnx")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return save_shallow_run(tmp_path_factory.mktemp("export"), "mask_rcnn_swin_t.py")


@pytest.fixture(scope="module")
def session(run):
    return run_export(run)


def build_fixed_detector(run, **options):
    """Like the exported file, it has fixed limits and no tiles."""
    detector = Detector(run, device="cpu", tile_size=0, **options)
    detector.predictor.grows_limits = False
    return detector


def assert_matches(session, detector, image):
    from swin_det.apis.verify_export import count_matches

    expected, outputs = detector(image), session.run(None, {"image": image})
    assert count_matches(expected, outputs, 0.5) == len(expected) == len(outputs[0])
    np.testing.assert_allclose(outputs[1], expected.scores, atol=1e-4)
    return len(expected)


@given(*[st.integers(1, 300)] * 4)
def test_resize_is_bit_exact_with_opencv(height, width, new_height, new_width):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    resized = resize_like_opencv(torch.from_numpy(image), new_width, new_height)
    np.testing.assert_array_equal(resized, cv2.resize(image, (new_width, new_height)))


def test_dynamic_image_sizes(session, run):
    detector = build_fixed_detector(run)
    counts = [assert_matches(session, detector, generate_image(*size)) for size in SIZES]
    assert len(set(counts)) > 1 and sum(counts) > 30


def test_image_with_no_detections(session, run):
    options = onnxruntime.SessionOptions()
    threshold = onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((), np.float32))
    options.add_initializer("score_threshold", threshold)
    outputs = onnxruntime.InferenceSession(run / "model.onnx", options).run(
        None, {"image": generate_image()}
    )
    assert [output.shape for output in outputs] == [(0, 4), (0,), (0,), (0, 28, 28)]


def test_file_is_self_contained_with_standard_operators(session, run):
    assert sorted(path.name for path in run.iterdir()) == ["epoch_1.pth", "model.onnx"]
    model = onnx.load(run / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert [(i.name, i.shape) for i in session.get_inputs()] == [("image", ["height", "width", 3])]
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata == dict(
        classes=[*NAMES],
        category_ids=[*CATEGORY_IDS],
        mask_threshold=0.5,
        pixel_format=dict(sample_type="uint8", strict=False),
        max_detections=12,
        precision="float32",
        best_threshold=None,
        tile_size=None,
    )
    assert str(Path(__file__).parents[2]).encode() not in (run / "model.onnx").read_bytes()


def test_documented_consumer(session, run, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/inference.md").read_text()
    (code,) = [c for c in re.findall(r"```python\n(.*?)```", page, re.S) if "onnxruntime" in c]
    Image.fromarray(generate_image(300, 400)).save(tmp_path / "photo.jpg")
    (tmp_path / "model.onnx").symlink_to(run / "model.onnx")
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    expected = build_fixed_detector(run)("photo.jpg")
    actual = np.stack(
        [names["paste_mask"](*pair) for pair in zip(names["masks"], names["boxes"], strict=True)]
    )
    reference = np.stack([expected.mask(index) for index in range(len(expected))])
    assert (actual & reference).sum() / (actual | reference).sum() > 0.999


@pytest.mark.parametrize("layer", ["bbox_head.fc_reg", "mask_head.conv_logits"])
def test_verification_detects_other_weights(layer, session, run):
    from swin_det.apis.verify_export import ExportError, verify_detector

    detector = Detector(run, device="cpu")
    detector.model.roi_head.get_submodule(layer).bias += 0.3
    with pytest.raises(ExportError, match="disagrees with PyTorch"):
        verify_detector(run / "model.onnx", detector, [])


def test_v2_backbone_only(tmp_path):
    run = save_shallow_run(tmp_path, "mask_rcnn_swinv2_t.py")
    session, backbone = (
        run_export(run, "--backbone-only"),
        Detector(run, device="cpu").model.backbone,
    )
    for shape in [(1, 3, 1, 1), (3, 3, 70, 45), (1, 3, 256, 256)]:
        images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        maps = session.run(None, {"images": images.numpy()})
        for actual, expected in zip(maps, backbone(images), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "has_masks"),
    [
        ("faster_rcnn_swin_t.py", False),
        ("cascade_mask_rcnn_swin_t_3x.py", True),
        ("retinanet_swin_t.py", False),
    ],
)
def test_other_detectors_match(name, has_masks, tmp_path):
    run = save_shallow_run(tmp_path, name)
    session = run_export(run, "--image-size", "200", "--score-threshold", "0.3")
    detector = build_fixed_detector(run, image_size=200, score_threshold=0.3)
    output_names = [output.name for output in session.get_outputs()]
    assert output_names == ["boxes", "scores", "labels", *["masks"] * has_masks]
    assert sum(assert_matches(session, detector, generate_image(*size)) for size in SIZES) > 30


def test_unsupported_detector_is_refused_and_existing_file_kept(tmp_path, capsys):
    config = build_narrow_config("faster_rcnn_swin_t.py")
    config.model.roi_head.bbox_roi_extractor.roi_layer.aligned = False
    (path := tmp_path / "model.onnx").write_text("earlier")
    assert main(["export", str(save_run(tmp_path, config)), str(path), "--overwrite"]) == 1
    assert "--backbone-only" in capsys.readouterr().err
    assert path.read_text() == "earlier"


def test_checkpoint_cannot_be_the_output(work_dir, capsys):
    assert main(["export", *[str(work_dir / "epoch_1.pth")] * 2]) == 1
    assert "ends in .onnx" in capsys.readouterr().err


def test_verification_fails_if_one_detection_is_wrong(session, run, monkeypatch):
    from swin_det.apis.verify_export import ExportError, verify_detector

    original_run = onnxruntime.InferenceSession.run

    def run_with_one_wrong_box(*args):
        outputs = original_run(*args)
        outputs[0][-1] += 5
        return outputs

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run_with_one_wrong_box)
    with pytest.raises(ExportError, match="11 of 12 detections"):
        verify_detector(run / "model.onnx", Detector(run, device="cpu"), [])


def test_verification_fails_without_detections(session, run, monkeypatch):
    from swin_det.apis.verify_export import verify_detector

    detector, empty = Detector(run, device="cpu"), [np.zeros((0, 4)), np.zeros(0), np.zeros(0)]
    detector.model.roi_head.bbox_head.fc_cls.bias[:-1] = -1e4
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: empty)
    with pytest.raises(SwinDetError, match="cannot be verified"):
        verify_detector(run / "model.onnx", detector, [])


def test_file_from_other_inputs_needs_overwrite(session, run, tmp_path, monkeypatch, capsys):
    def stop_before_tracing(*_):
        raise SwinDetError("tracing started")

    monkeypatch.setattr("swin_det.apis.export._convert_detector", stop_before_tracing)
    (tmp_path / "text.onnx").write_text("not a model")
    for path, flags, message in [
        (run / "model.onnx", [], "tracing started"),
        (run / "model.onnx", ["--score-threshold", "0.9"], "--overwrite"),
        (run / "model.onnx", ["--backbone-only"], "--overwrite"),
        (tmp_path / "text.onnx", [], "--overwrite"),
        (tmp_path / "text.onnx", ["--overwrite"], "tracing started"),
    ]:
        expected = path.read_bytes()
        assert main(["export", str(run), str(path), *flags]) == 1
        assert message in capsys.readouterr().err and path.read_bytes() == expected


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_lower_precision_reports_the_change_in_ap(precision, run, tmp_path, capsys):
    from tests.data.helpers import write_dataset

    data, path = write_dataset(tmp_path / "data", classes=NAMES), tmp_path / "model.onnx"
    command = ["export", str(run), str(path), "--precision", precision, "--max-detections", "7"]
    assert main(command) == 1 and "need --data" in capsys.readouterr().err
    assert main([*command, "--data", str(data)]) == 0
    output = capsys.readouterr().out
    assert f"{precision} changes box AP from" in output and "at most 7 detections" in output
    assert len(onnxruntime.InferenceSession(path).run(None, {"image": generate_image()})[0]) == 7
