"""A work dir that release e3be4bf wrote still tests, predicts, exports and resumes.

format_1_run.zip holds a tiny Mask R-CNN's config and its work dir. That release trained it on
`write_dataset`'s images with `--epochs 80 --batch-size 2 --image-size 64 --seed 0 --cfg-options
optim_wrapper.optimizer.lr=0.01`, validated it after step 312, and received SIGTERM in step 314.
Only the directory prefix in `last_checkpoint` and `metrics.json` was edited. Never regenerate it.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import swin_det
from swin_det.cli import main
from swin_det.openmmlab.config.options import TrainOptions
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.training import SwinRunner
from tests.openmmlab.training.helpers import load_checkpoint, read_scores, write_dataset

WORK_DIR = Path("work_dir")
HOLDOUT_IDS = [7, 9, 16, 20]  # Of `write_dataset(train=20)`, as e3be4bf computes them.


@pytest.fixture(autouse=True)
def expected_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).with_name("format_1_run.zip"))
    write_dataset(tmp_path / "data")
    return read_scores(WORK_DIR)


@pytest.mark.parametrize(
    ("config", "data"), [("tiny.py", None), ("tiny.py", "data"), ("work_dir/tiny.py", None)]
)
def test_testing_gives_the_recorded_metrics(config, data, expected_scores):
    assert expected_scores["coco/segm_mAP"] > 0.5
    result = swin_det.test(config, WORK_DIR, data, verbose=False)
    assert result.metrics == pytest.approx(expected_scores, abs=1e-6)


def test_predictions_give_the_recorded_metrics(expected_scores, capsys):
    images = map(str, Path("data/images").glob("val_*"))
    assert main(["predict", str(WORK_DIR), *images, "--out", "output"]) == 0
    capsys.readouterr()
    assert main(["evaluate", "data/val.json", "output/predictions.json", "--json"]) == 0
    actual = json.loads(capsys.readouterr().out)
    for key in ("coco/bbox_mAP", "coco/segm_mAP"):
        assert actual[key] == pytest.approx(expected_scores[key], abs=1e-6)


def test_export_passes_its_own_check():
    onnx = pytest.importorskip("onnx")
    assert main(["export", str(WORK_DIR), "detector.onnx"]) == 0
    onnx.checker.check_model("detector.onnx")


def test_resuming_restores_the_optimizer_and_schedulers_exactly(monkeypatch):
    saved = load_checkpoint(WORK_DIR / "iter_314.pth")
    options = TrainOptions(work_dir=WORK_DIR, resume=True)
    with SwinRunner.open_training(LoadedConfig.load("tiny.py"), options) as runner:
        monkeypatch.setattr(runner.train_loop, "run", lambda: None)
        runner.train()
        runner.save_checkpoint(".", "again.pth", meta=dict(epoch=runner.epoch, iter=runner.iter))
    assert len(runner.optim_wrapper.optimizer.param_groups) == 2
    again = load_checkpoint("again.pth")
    assert (again["meta"]["epoch"], again["meta"]["iter"]) == (78, 314)
    assert again["param_schedulers"] == saved["param_schedulers"]
    assert again["optimizer"]["param_groups"] == saved["optimizer"]["param_groups"]
    for actual, expected in [(again, saved), (again["optimizer"], saved["optimizer"])]:
        key = "state" if "state" in expected else "state_dict"
        torch.testing.assert_close(actual[key], expected[key], rtol=0, atol=0)


def test_the_run_resumes_to_its_end(expected_scores, capsys):
    result = swin_det.train("tiny.py", work_dir=WORK_DIR, resume=True)
    assert "schedule differs" not in capsys.readouterr().out
    meta = load_checkpoint(WORK_DIR / "epoch_80.pth")["meta"]
    assert meta["iter"] == 320
    assert meta["config"]["train_dataloader"]["dataset"]["split_version"] == 1
    assert result.metrics["coco/segm_mAP"] > 0.4
    assert max(result.best_checkpoints.values()) >= expected_scores["coco/segm_mAP"] - 1e-6


def test_testing_and_resuming_keep_the_holdout_of_that_release():
    write_dataset(Path("single"), train=20, val=0)
    Path("single/val.json").unlink()
    result = swin_det.train("tiny.py", "single", work_dir=WORK_DIR, resume=True, verbose=False)
    for checkpoint in (result.checkpoint, *result.best_checkpoints):
        swin_det.test("tiny.py", checkpoint, "single", out="val.pkl", overwrite=True, verbose=False)
        samples = pickle.loads(Path("val.pkl").read_bytes())
        assert [sample["img_id"] for sample in samples] == HOLDOUT_IDS
