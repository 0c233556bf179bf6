"""Each failure is caused in a real run of two epochs, of four steps each."""

import os
import signal

import pytest

from tests.openmmlab.training.helpers import inject_fault, load_checkpoint


def assert_first_epoch_is_kept(project, result):
    assert project.list_checkpoints() == ["best_coco_segm_mAP_epoch_1.pth", "epoch_1.pth"]
    assert f"The last good checkpoint is {project.work_dir / 'epoch_1.pth'}" in result.err
    weights = load_checkpoint((project.work_dir / "last_checkpoint").read_text())["state_dict"]
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert len(result.err.splitlines()) <= 4


def test_a_non_finite_loss_names_its_step_and_images(project):
    result = project.train(*inject_fault("inject_nan_loss", 6))
    images = (project.root / "batch.txt").read_text().split("\n")
    result.assert_error("not finite at step 6", "loss_rpn_cls", *images)
    assert_first_epoch_is_kept(project, result)


@pytest.mark.parametrize(
    ("action", "step", "workers", "messages"),
    [
        ("inject_inf_gradient", 8, 0, ["rpn_cls.bias", "not finite after step 8"]),
        ("fill_disk", 6, 0, ["The disk is full"]),
        ("exhaust_memory", 6, 0, ["Out of memory", "--batch-size", "--image-size", "with_cp"]),
        ("corrupt_image", 4, 0, ["train_3.png"]),
        ("corrupt_image", 4, 1, ["train_3.png"]),
        ("kill_workers", 5, 1, ["worker died", "num_workers=0"]),
    ],
)
def test_a_failure_is_explained_and_keeps_the_checkpoint(project, action, step, workers, messages):
    result = project.train(*inject_fault(action, step, f"train_dataloader.num_workers={workers}"))
    result.assert_error(*messages)
    assert_first_epoch_is_kept(project, result)


def test_images_that_no_anchor_fits_in_are_explained(project):
    option = "model.train_cfg.rpn.allowed_border"
    result = project.train("--image-size", 16, "--cfg-options", f"{option}=0")
    result.assert_error("smaller than every anchor", "--image-size", f"{option}=-1")


def test_a_run_continues_without_an_image_that_became_corrupt(project):
    project.train(*inject_fault("corrupt_image", 4)).assert_error("train_3.png")
    assert "7 images" in project.train("--resume", "--skip-bad").assert_success().out
    assert "epoch_2.pth" in project.list_checkpoints()


def test_a_run_outlives_the_reader_of_its_output(project):
    project.train(*inject_fault("close_stdout_pipe", 2)).assert_success()
    assert "epoch_2.pth" in project.list_checkpoints()
    assert (project.work_dir / "report.html").exists()


def test_a_dead_rank_ends_the_other(project):
    survivor, dead = project.train_ranks(
        "--batch-size", 1, *inject_fault("send_sigkill", 6, rank=1)
    )
    assert dead.status == -signal.SIGKILL
    survivor.assert_error("Another rank died")
    assert_first_epoch_is_kept(project, survivor)


def test_an_unwritable_work_dir_is_refused_before_training(project):
    (project.root / "file").touch()
    result = project.train(work_dir=project.root / "file" / "run")
    result.assert_error("Cannot write to the work dir", "--work-dir")
    assert "step" not in result.out


def test_a_work_dir_serves_one_run(project):
    first = project.start(*inject_fault("pause", 1))
    first.wait_until((project.root / "paused").exists)
    project.train("--resume").assert_error("Another run is using")
    os.remove(project.root / "paused")
    first.finish().assert_success()

    before = {path: path.stat().st_mtime_ns for path in project.work_dir.glob("[!.]*")}
    project.train().assert_error("checkpoints of an earlier run", "--resume")
    assert {path: path.stat().st_mtime_ns for path in project.work_dir.glob("[!.]*")} == before


def test_the_coco_recipe_without_coco_says_what_to_do(project):
    result = project.command("train", "mask_rcnn_swin_t.py")
    result.assert_error("data/coco/annotations/instances_train2017.json", "--data", "quickstart.py")
    assert not (project.root / "work_dirs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cfg-options", "train_cfg.max_epoch=3"], "max_epoch"),
        (["--cfg-options", "train_cgf.max_epochs=3"], "Did you mean 'train_cfg'"),
        (["--cfg-options", "model.neck.type=FNP"], "FNP"),
        (["--cfg-options", "param_scheduler.5.end=3"], "--cfg-options"),
        (["--cfg-options", "cuda_graphs=no"], "must be True or False, not 'no'"),
        (["--cfg-options", "model.neck.out_channels=32"], "model.rpn_head.in_channels=32"),
        (["--cfg-options", "model.roi_head.mask_head.in_channels=8"], "mask_head.in_channels=16"),
        (["--load-from", "nowhere.pth"], "nowhere.pth"),
        (["--launcher", "slurm"], "srun"),
    ],
)
def test_a_mistyped_setting_is_named(project, flags, message):
    project.train(*flags).assert_error(message)


def test_a_missing_image_is_found_before_the_first_step_and_can_be_skipped(project):
    (project.data / "images" / "train_2.png").unlink()
    project.train().assert_error("train_2.png", "--skip-bad")
    assert "7 images" in project.train("--skip-bad", "--epochs", 1).assert_success().out
