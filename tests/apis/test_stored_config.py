"""A stored config is data: whatever could make it run code needs an explicit config instead."""

import functools
import sys

import pytest
import torch

from swin_det import Detector
from swin_det.errors import CheckpointError
from swin_det.openmmlab.config.tree import get_by_path
from tests.apis.helpers import assert_equal_detections, generate_image
from tests.checkpoint.narrow_detectors import build_narrow_config

PIPELINE = "test_dataloader.dataset.pipeline"


def save_modified_checkpoint(work_dir, path, key_path, **options):
    checkpoint = torch.load(work_dir / "epoch_1.pth")
    get_by_path(checkpoint["meta"], f"config.{key_path}".rstrip(".")).update(options)
    torch.save(checkpoint, path)
    return path


@pytest.mark.parametrize(
    ("key_path", "options"),
    [
        ("model", dict(type="payload.run")),
        ("model.neck", dict(type="payload")),
        ("model.neck", dict(_scope_="payload")),
        ("model.neck", dict(type=["FPN"])),
        ("model.test_cfg.rcnn.nms", dict(type="__import__('payload')")),
        (
            "model",
            dict(type="KnowledgeDistillationSingleStageDetector", teacher_config="payload.py"),
        ),
        (f"{PIPELINE}.0", dict(type="payload.run")),
        (f"{PIPELINE}.1", dict(type="mmdet.payload.run")),
        ("", dict(custom_imports=dict(imports=["swin_det", "payload"]))),
        ("model", dict(nested=functools.reduce(lambda inner, _: [inner], range(40), []))),
        ("model", dict(wide=functools.reduce(lambda inner, _: [inner] * 9, range(20), []))),
    ],
)
def test_unsafe_config_is_refused(key_path, options, work_dir, tmp_path, monkeypatch):
    (tmp_path / "payload.py").write_text("open('ran', 'w').close()\ndef run(**_): pass\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CheckpointError, match="config that you trust: config=FILE"):
        Detector(save_modified_checkpoint(work_dir, tmp_path / "w.pth", key_path, **options))
    assert "payload" not in sys.modules and not (tmp_path / "ran").exists()


def test_explicit_config_replaces_stored_config(detector, work_dir, tmp_path):
    path = save_modified_checkpoint(
        work_dir, tmp_path / "w.pth", "model.neck", type="my_project.Neck"
    )
    detections = Detector(path, config=build_narrow_config("mask_rcnn_swin_t.py"))(generate_image())
    assert_equal_detections(detections, detector(generate_image()))


def test_mmdets_own_scope_is_allowed(detector, work_dir, tmp_path):
    path = save_modified_checkpoint(
        work_dir, tmp_path / "w.pth", "model.neck", type="mmdet.SwinFPN", _scope_="mmdet"
    )
    assert_equal_detections(Detector(path)(generate_image()), detector(generate_image()))
