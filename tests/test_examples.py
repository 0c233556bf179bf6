"""The downstream project under examples/ trains under both launchers."""

import os
from pathlib import Path

from swin_det.checkpoint import find_checkpoint, read_checkpoint
from tests.openmmlab.detectors import MMDET_FILES, NARROW, run_python

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "gated_fpn"
SHORT_RUN = [
    *(f"model.backbone.{name}={value}".replace(" ", "") for name, value in NARROW.items()),
    "model.backbone.pretrained=None",
    "train_cfg.max_epochs=1",
    "train_dataloader.dataset.indices=4",
    "val_dataloader.dataset.indices=2",
    "test_dataloader.dataset.indices=2",
]


def launch(*arguments, cwd, module_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, module_path))}
    return run_python(*arguments, "--cfg-options", *SHORT_RUN, cwd=cwd, env=environment)


def test_trains_under_swin_det_which_finds_the_module_beside_the_config(tmp_path):
    arguments = [ROOT / "tools" / "train.py", EXAMPLE / "config.py", "--work-dir", "run"]
    launch(*arguments, cwd=tmp_path, module_path=[ROOT])
    assert_custom_neck_trained(tmp_path / "run")


def test_trains_and_is_tested_under_mmdets_scripts(tmp_path):
    options = dict(cwd=tmp_path, module_path=[ROOT, EXAMPLE])
    launch(
        MMDET_FILES / "tools" / "train.py", EXAMPLE / "config.py", "--work-dir", "run", **options
    )
    assert_custom_neck_trained(tmp_path / "run")
    arguments = [MMDET_FILES / "tools" / "test.py", EXAMPLE / "config.py", "run/epoch_1.pth"]
    assert "coco/segm_mAP" in launch("-m", "swin_det.launch", *arguments, **options)


def assert_custom_neck_trained(work_dir):
    weights = read_checkpoint(find_checkpoint(work_dir))["state_dict"]
    assert weights["neck.gates.3"].shape == (64, 1, 1)
    assert (weights["neck.gates.3"] != 1).any()
    (log,) = work_dir.glob("*/*.log")
    assert "coco/segm_mAP" in log.read_text()
