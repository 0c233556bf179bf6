"""`swin-det train` and `test`, as users run them."""

import html
import json
import pickle
import shutil
from pathlib import Path

import mmdet
import pytest
import torch
from mmengine.config import Config
from PIL import Image

from swin_det.checkpoint import read_checkpoint
from tests.data.helpers import SPECIAL_NAMES
from tests.openmmlab.training.helpers import (
    Command,
    Project,
    assert_same_weights,
    load_checkpoint,
    read_metrics,
    read_scores,
    write_dataset,
)
from tools.benchmarks.stock import build_stock_config

MMDET_TOOLS = Path(mmdet.__file__).parent / ".mim" / "tools"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trained"))
    flags = ["--epochs", 20, "--cfg-options", "train_cfg.val_interval=10"]
    project.result = project.train(*flags, "default_hooks.checkpoint.interval=10").assert_success()
    return project


def run_test(project, checkpoint, work_dir, *flags):
    argv = ["test", project.config, checkpoint, "--data", project.data, "--work-dir", work_dir]
    return project.command(*argv, *flags)


def test_training_learns_and_leaves_the_usual_work_dir(trained):
    assert read_scores(trained.work_dir)["coco/bbox_mAP_50"] > 0.3
    assert read_metrics(trained.work_dir)["checkpoint"] == str(trained.work_dir / "epoch_20.pth")
    assert read_metrics(trained.work_dir)["split"] == "val"
    meta = load_checkpoint(trained.work_dir / "epoch_20.pth")["meta"]
    assert meta["format_version"] == 1
    assert meta["dataset_meta"] == dict(classes=("red", "green"), category_ids=(3, 13))
    assert meta["config"] == Config.fromfile(trained.work_dir / "narrow.py").to_dict()
    assert "<svg" in (trained.work_dir / "report.html").read_text(encoding="utf-8")


def test_checkpoints_have_the_keys_of_format_1(trained):
    """Removing or redefining a key needs a new `format_version`. An optional key does not."""
    last, best = (
        load_checkpoint(*trained.work_dir.glob(name)) for name in ("epoch_*.pth", "best_*.pth")
    )
    assert set(best) == {"meta", "state_dict", "message_hub"}
    assert set(last) - set(best) == {"optimizer", "param_schedulers", "gradients"}
    assert set(last["meta"]) == {
        *("format_version", "dataset_meta", "config", "epoch", "iter", "epoch_length", "seed"),
        *("experiment_name", "time", "mmengine_version"),
    }
    assert set(best["meta"]) - set(last["meta"]) == {"best", "score_threshold"}


def test_the_best_checkpoint_has_no_absolute_path(trained):
    best = load_checkpoint(*trained.work_dir.glob("best_*.pth"))
    text = repr([best["meta"], best["message_hub"]])
    assert "train.json" in text and "'/" not in text and trained.root.name not in text


def test_piped_output_is_short_and_plain_and_the_log_has_the_rest(trained):
    out = trained.result.out
    assert "\x1b" not in out and "\r" not in out and "mmengine" not in out
    assert len(out.splitlines()) < 50
    for message in (
        "learning rate 0.004",
        " left",
        "box AP",
        "mask AP",
        "epoch_20.pth",
        "report.html",
    ):
        assert message in out
    (log,) = trained.work_dir.glob("*/*.log")
    for message in ("System environment", "'SwinBackbone'", "learning rate 0.004"):
        assert message in log.read_text(encoding="utf-8")


def test_a_terminal_gets_a_progress_bar(project):
    terminal = dict(TTY_COMPATIBLE="1", TTY_INTERACTIVE="1", FORCE_COLOR="1", TERM="xterm")
    out = project.train("--epochs", 1, env=terminal).assert_success().out
    assert "━" in out and " left" in out and "step 1/4" not in out


def test_testing_gives_the_metrics_of_training(trained, tmp_path):
    flags = ["--show-dir", tmp_path / "drawn", "--out", tmp_path / "all.pkl"]
    run_test(trained, trained.work_dir / "epoch_20.pth", tmp_path, *flags).assert_success()
    assert read_metrics(tmp_path) == read_metrics(trained.work_dir)
    assert len(pickle.loads((tmp_path / "all.pkl").read_bytes())) == 5
    assert sorted(p.name for p in (tmp_path / "drawn").iterdir()) == [
        f"val_{n}.png" for n in range(5)
    ]
    assert (tmp_path / "test_report.html").exists()


def test_a_work_dir_stands_for_its_best_checkpoint_on_any_split(trained, tmp_path):
    run_test(trained, trained.work_dir, tmp_path, "--split", "train").assert_success()
    assert Path(read_metrics(tmp_path)["checkpoint"]).name.startswith("best_")
    assert read_metrics(tmp_path)["split"] == "train"


def test_a_split_without_annotations_has_its_results_written(trained, tmp_path):
    content = json.loads((trained.data / "val.json").read_text())
    del content["annotations"]
    (tmp_path / "test.json").write_text(json.dumps(content))
    flags = ["--split", "test", "--test-annotations", tmp_path / "test.json"]
    flags += ["--test-images", trained.data / "images"]
    run_test(trained, trained.work_dir, tmp_path / "out", *flags).assert_success()
    results = json.loads((tmp_path / "out" / "results.segm.json").read_text())
    assert results and {entry["category_id"] for entry in results} <= {3, 13}
    assert not (tmp_path / "out" / "metrics.json").exists()


def test_tta_scores_boxes_and_masks(trained, tmp_path):
    run_test(trained, trained.work_dir, tmp_path, "--tta").assert_success()
    for key in ("coco/bbox_mAP_50", "coco/segm_mAP_50"):
        assert read_scores(tmp_path)[key] > read_scores(trained.work_dir)[key] - 0.2 > 0


def test_testing_refuses_what_cannot_work(trained, tmp_path):
    inside = ["--show-dir", trained.data / "images"]
    run_test(trained, trained.work_dir, tmp_path, *inside).assert_error(
        "among the dataset's images"
    )
    other = ["--data", write_dataset(tmp_path / "other", classes=("red", "green", "blue"))]
    run_test(trained, trained.work_dir, tmp_path, *other).assert_error("2 classes", "'blue'")
    chosen = ["--cfg-options", "test_dataloader.dataset.metainfo.classes=[red,green]"]
    assert (
        "'blue'"
        in run_test(trained, trained.work_dir, tmp_path, *other, *chosen).assert_success().out
    )


def test_a_file_that_stock_mmdet_trained_is_tested_and_fine_tuned(trained, tmp_path):
    config = Config.fromfile(trained.work_dir / "narrow.py").to_dict()
    del config["runner_type"]
    config.update(
        model=build_stock_config(config["model"]), load_from=str(trained.work_dir / "epoch_20.pth")
    )
    config["train_cfg"].update(max_epochs=1)
    config["optim_wrapper"]["optimizer"].update(lr=1e-5)
    config["default_hooks"].update(checkpoint=dict(type="CheckpointHook"))
    # So narrow an RPN gives many anchors equal scores, whose order is undefined. Keep them all.
    keep_all = {"nms_pre": 2000, "max_per_img": 2000, "nms.iou_threshold": 1.0}
    options = {f"model.test_cfg.rpn.{key}": value for key, value in keep_all.items()}
    stock_config = Config(config)
    stock_config.merge_from_dict(options)
    stock_config.dump(tmp_path / "stock.py")
    argv = [MMDET_TOOLS / "train.py", tmp_path / "stock.py", "--work-dir", tmp_path / "stock"]
    assert trained.command(*argv).status == 0
    (log,) = tmp_path.glob("stock/*/vis_data/scalars.json")
    stock_scores = json.loads(log.read_text().splitlines()[-1])
    file = tmp_path / "stock" / "epoch_1.pth"

    flags = "--image-size", 64, "--cfg-options", *(f"{k}={v}" for k, v in options.items())
    run_test(trained, file, tmp_path / "test", *flags).assert_success()
    actual = read_scores(tmp_path / "test")
    assert actual["coco/segm_mAP"] > 0
    assert actual == pytest.approx({key: stock_scores[key] for key in actual}, abs=1e-3)

    project = Project(tmp_path, classes=("a", "b", "c"))
    run_test(project, file, tmp_path / "test").assert_error("2 classes", "--load-from")
    frozen = ["--cfg-options", "optim_wrapper.optimizer.lr=0.0"]
    assert (
        "fc_cls" in project.train("--load-from", file, "--epochs", 1, *frozen).assert_success().out
    )
    before, after = (read_checkpoint(f)["state_dict"] for f in (file, project.work_dir))
    reinitialized = {
        name.split(".")[-2] for name in after if not torch.equal(before[name], after[name])
    }
    assert reinitialized == {"fc_cls", "fc_reg", "conv_logits"}


def test_tensorboard_works_through_the_usual_config(project):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    project.configure("visualizer = dict(vis_backends=[dict(type='TensorboardVisBackend')])")
    project.train().assert_success()
    (directory,) = project.work_dir.glob("*/vis_data")
    written = events.EventAccumulator(str(directory)).Reload()
    assert len(written.Scalars("loss")) == 8
    last = written.Scalars("coco/segm_mAP")[-1].value
    assert last == pytest.approx(read_scores(project.work_dir)["coco/segm_mAP"])


def test_the_dumped_config_runs_unchanged_under_mmdets_scripts(project):
    project.train("--epochs", 1).assert_success()
    dumped, again = project.work_dir / "narrow.py", project.root / "again"
    assert project.command(MMDET_TOOLS / "train.py", dumped, "--work-dir", again).status == 0
    assert_same_weights(project.work_dir / "epoch_1.pth", again / "epoch_1.pth")
    result = project.command(MMDET_TOOLS / "test.py", dumped, again / "epoch_1.pth")
    assert result.status == 0, result.err
    assert "coco/segm_mAP" in result.out


def test_a_childs_data_root_moves_the_data_under_any_launcher(project):
    project.configure(f"data_root = {str(project.data)!r}\ntrain_cfg.update(max_epochs=1)")
    result = project.command(
        MMDET_TOOLS / "train.py", project.config, "--work-dir", project.work_dir
    )
    assert result.status == 0, result.err
    assert load_checkpoint(project.work_dir / "epoch_1.pth")["meta"]["dataset_meta"]["classes"] == (
        "red",
        "green",
    )


def test_fine_tuning_other_classes_of_boxes_in_mixed_precision(trained, tmp_path):
    project = Project(tmp_path, classes=("a", "b", "c"), masks=False)
    unreachable = "model.backbone.pretrained=never-read.pth"
    flags = ["--load-from", trained.work_dir, "--epochs", 1, "--amp"]
    out = (
        project.train(*flags, "--cfg-options", unreachable, "optim_wrapper.dtype=bfloat16")
        .assert_success()
        .out
    )
    assert "only boxes" in out and "fc_cls" in out and "bfloat16" in out
    assert "coco/segm_mAP" not in read_scores(project.work_dir)
    run_test(project, project.work_dir, tmp_path / "test").assert_success()
    assert read_scores(tmp_path / "test") == read_scores(project.work_dir)
    run_test(project, project.work_dir, tmp_path / "mirrored", "--tta").assert_success()
    assert read_scores(tmp_path / "mirrored").keys() == read_scores(project.work_dir).keys()


def test_class_names_stay_text(tmp_path):
    project = Project(tmp_path, classes=SPECIAL_NAMES, train=9, val=8)
    out = project.train("--epochs", 1).assert_success().out
    dumped = Config.fromfile(project.work_dir / "narrow.py")
    assert tuple(dumped.train_dataloader.dataset.metainfo.classes) == SPECIAL_NAMES
    assert (
        load_checkpoint(project.work_dir / "epoch_1.pth")["meta"]["dataset_meta"]["classes"]
        == SPECIAL_NAMES
    )
    report = (project.work_dir / "report.html").read_text(encoding="utf-8")
    assert "<script>" not in report
    assert all(name in out and name in html.unescape(report) for name in SPECIAL_NAMES)

    drawn = tmp_path / "drawn"
    argv = ["test", project.work_dir / "narrow.py", project.work_dir, "--show-dir", drawn]
    project.command(*argv).assert_success()
    assert len([Image.open(path).size for path in drawn.iterdir()]) == 8


def test_the_quickstart_needs_no_flags_and_a_second_run_gets_its_own_directory(project):
    shutil.rmtree(project.data)
    few = [
        "--cfg-options",
        "train_dataloader.dataset.indices=4",
        "val_dataloader.dataset.indices=2",
    ]
    for _ in range(2):
        out = project.command("train", project.config, *few).assert_success().out
    assert "circle, square, triangle" in out
    runs = [project.root / "work_dirs" / name for name in ("narrow", "narrow-2")]
    assert_same_weights(*(run / "epoch_2.pth" for run in runs))
    resumed = project.command("train", project.config, "--resume", *few).assert_success()
    assert f"Resuming from {runs[1]}" in resumed.out


def test_a_test_is_written_beside_its_own_run_and_never_into_another(trained, tmp_path):
    first, second = (tmp_path / "work_dirs" / name for name in ("narrow", "narrow-2"))
    for run in (first, second):
        shutil.copytree(trained.work_dir, run)
    standalone = shutil.copy(first / "epoch_20.pth", tmp_path / "standalone.pth")
    for checkpoint, directory in [
        (second, second / "test"),
        (standalone, first / "test-standalone"),
    ]:
        argv = ["test", trained.config, checkpoint, "--data", trained.data]
        Command(*argv, cwd=tmp_path).finish().assert_success()
        assert read_metrics(directory)["checkpoint"].startswith(str(checkpoint))
    assert not (first / "test").exists()


def test_likely_typos_and_a_fallback_from_triton_are_shown(project):
    project.configure("optim_wraper = dict()")
    options = ["model.test_cfg.rcnn.score_thresh=0.5", "model.backbone.attention=triton"]
    out = project.train("--epochs", 1, "--cfg-options", *options).assert_success().out
    assert out.count("Did you mean") == 2
    for message in ("mean `optim_wrapper`", "mean `score_thr`", "not the Triton kernel"):
        assert message in out
    (log,) = project.work_dir.glob("*/*.log")
    assert "requires_grad=True to a scalar" not in log.read_text(encoding="utf-8")
