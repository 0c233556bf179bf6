import os
import random
import shutil
import signal
import time

import pytest

from tests.openmmlab.training.helpers import (
    Project,
    assert_same_weights,
    inject_fault,
    load_checkpoint,
    read_metrics,
    read_scores,
    write_dataset,
)

# Eight images in batches of two: four steps an epoch, and two epochs.
ITERATION_BASED = """
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=8, val_interval=4)
train_dataloader = dict(sampler=dict(type="InfiniteSampler"))
param_scheduler = [dict(type="MultiStepLR", by_epoch=False, milestones=[5])]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=4))
log_processor = dict(by_epoch=False)
"""


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("baseline"))
    project.train("--seed", 7).assert_success()
    return project


@pytest.mark.parametrize(
    ("action", "step", "workers", "status", "saved"),
    [
        ("send_sigterm", 2, 0, 143, "iter_2.pth"),
        ("send_sigterm", 6, 2, 143, "iter_6.pth"),
        ("send_sigint", 4, 1, 130, "iter_4.pth"),
        ("send_sighup", 3, 1, 129, "iter_3.pth"),
        ("send_sigterm", "validation", 0, 143, "epoch_1.pth"),
    ],
)
def test_a_stopped_run_resumes_bit_for_bit(baseline, project, action, step, workers, status, saved):
    loading = f"train_dataloader.num_workers={workers}"
    stopped = project.train("--seed", 7, *inject_fault(action, step, loading))
    assert (stopped.status, stopped.err) == (status, "")
    assert f"{saved}: continue with --resume" in stopped.out

    project.train("--resume").assert_success()
    assert_same_weights(project.work_dir / "epoch_2.pth", baseline.work_dir / "epoch_2.pth")
    assert read_scores(project.work_dir) == read_scores(baseline.work_dir)
    assert project.list_checkpoints() == baseline.list_checkpoints()
    curves = [
        load_checkpoint(p.work_dir / "epoch_2.pth")["message_hub"] for p in (project, baseline)
    ]
    assert curves[0]["runtime_info"]["history"] == curves[1]["runtime_info"]["history"]


@pytest.mark.parametrize(
    ("config", "flags", "last"),
    [
        ("", ["--accumulate", 3], "epoch_2.pth"),
        ("custom_hooks = [dict(type='EMAHook', momentum=0.3)]", [], "epoch_2.pth"),
        ("optim_wrapper.update(type='AmpOptimWrapper', dtype='float16')", [], "epoch_2.pth"),
        (ITERATION_BASED, [], "iter_8.pth"),
    ],
    ids=["accumulation", "ema", "loss-scaler", "iteration-based"],
)
def test_every_kind_of_state_is_resumed(project, config, flags, last):
    project.configure(config)
    project.train(*flags, work_dir=project.root / "whole").assert_success()
    assert project.train(*flags, *inject_fault("send_sigterm", 5)).status == 143
    project.train("--resume").assert_success()
    assert_same_weights(project.work_dir / last, project.root / "whole" / last)
    resumed, whole = (
        load_checkpoint(work_dir / last)["optimizer"]
        for work_dir in (project.work_dir, project.root / "whole")
    )
    assert resumed.get("loss_scaler") == whole.get("loss_scaler")


def test_another_seed_gives_other_weights(baseline, project):
    project.train("--seed", 8).assert_success()
    with pytest.raises(AssertionError):
        assert_same_weights(project.work_dir / "epoch_2.pth", baseline.work_dir / "epoch_2.pth")


def test_samples_already_seen_are_not_loaded_again(project):
    assert project.train("--epochs", 1, *inject_fault("send_sigterm", 2)).status == 143
    project.train(
        "--epochs", 1, *inject_fault("record_images", "all"), work_dir=project.root / "whole"
    )
    seen = (project.root / "batches.txt").read_text().split()[:4]
    # The checks read every image before the first step, so these break just after them.
    project.configure(
        "custom_hooks = [dict(type='tests.openmmlab.training.fault_injection.RemoveFilesHook', "
        f"paths={[str(project.data / 'images' / name) for name in seen]!r})]"
    )
    project.train("--resume").assert_success()
    assert not (project.data / "images" / seen[0]).exists()
    assert_same_weights(project.work_dir / "epoch_1.pth", project.root / "whole" / "epoch_1.pth")


def test_a_moved_run_resumes_with_its_flags_and_can_be_lengthened(baseline, tmp_path):
    moved = shutil.copytree(baseline.work_dir, tmp_path / "moved")
    before = baseline.list_checkpoints()
    argv = ["train", baseline.config, "--resume", moved, "--epochs", 4, "--batch-size", 4]
    result = baseline.command(*argv).assert_success()
    assert "resized to 64 pixels" in result.out
    assert "The schedule differs" in result.out
    last = load_checkpoint(moved / "epoch_4.pth")
    assert last["meta"]["iter"] == 8
    assert last["param_schedulers"][1]["end"] == 8
    assert read_metrics(moved)["checkpoint"] == str(moved / "epoch_4.pth")
    assert baseline.list_checkpoints() == before


def test_resuming_restores_numeric_options_and_requires_text_options_again(project):
    numbers = ["optim_wrapper.optimizer.lr=0.001", "model.roi_head.bbox_head.fc_out_channels=24"]
    text = "model.neck.upsample_cfg.mode=bilinear"
    project.train("--cfg-options", *numbers, text, work_dir=project.root / "whole").assert_success()
    assert project.train(*inject_fault("send_sigterm", 3, *numbers, text)).status == 143
    project.train("--resume").assert_error(f"--cfg-options {text}")
    project.train("--resume", "--cfg-options", text).assert_success()
    assert_same_weights(project.work_dir / "epoch_2.pth", project.root / "whole" / "epoch_2.pth")


def test_flags_override_the_restored_flags(project):
    stopped = project.train("--epochs", 3, "--amp", *inject_fault("send_sigterm", 1))
    assert stopped.status == 143
    flags = ["--no-amp", "--cfg-options", "train_cfg.max_epochs=1"]
    out = project.train("--resume", *flags).assert_success().out
    assert "float32" in out and "1 epoch," in out


def test_resuming_another_run_is_an_error(baseline, tmp_path):
    work_dir = shutil.copytree(baseline.work_dir, tmp_path / "run")
    dumped = (work_dir / "narrow.py").read_text()
    other = write_dataset(tmp_path / "other", classes=("red", "blue"))
    baseline.train("--resume", "--data", other, work_dir=work_dir).assert_error("'green'", "'blue'")
    wider = ["--cfg-options", "model.roi_head.bbox_head.fc_out_channels=48"]
    baseline.train("--resume", *wider, work_dir=work_dir).assert_error(
        "another model", "shared_fcs"
    )
    frozen = ["--cfg-options", "model.backbone.frozen_stages=1"]
    baseline.train("--resume", *frozen, work_dir=work_dir).assert_error("frozen parameters")
    (best,) = work_dir.glob("best_*.pth")
    baseline.train("--resume", best, work_dir=work_dir).assert_error("weights only", "--load-from")
    assert baseline.list_checkpoints(work_dir) == baseline.list_checkpoints()
    assert (work_dir / "narrow.py").read_text() == dumped


def test_timed_checkpoints_replace_each_other_and_old_epochs_are_pruned(project):
    keeping = [f"default_hooks.checkpoint.{option}" for option in ("minutes=0", "max_keep_ckpts=2")]
    assert (
        project.train("--epochs", 4, *inject_fault("send_sigkill", 15, *keeping)).status
        == -signal.SIGKILL
    )
    best, *others = project.list_checkpoints()
    assert best.startswith("best_coco_segm_mAP_epoch_")
    assert others == ["epoch_2.pth", "epoch_3.pth", "iter_14.pth"]


@pytest.mark.parametrize("kill_count", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_resume_survives_sigkill_at_any_moment(project, kill_count):
    rng = random.Random(0)
    flags = [
        "--epochs",
        3 * kill_count,
        "--resume",
        "--cfg-options",
        "default_hooks.checkpoint.minutes=0",
    ]
    flags += ["train_dataloader.num_workers=1", "train_cfg.val_interval=3"]
    pointer, interrupted_saves = project.work_dir / "last_checkpoint", 0

    def is_saving():
        return any(project.work_dir.glob(".*.pth.*.partial"))

    for kill in range(kill_count):
        before = pointer.read_text() if kill else None
        command = project.start(*flags)
        command.wait_until(lambda before=before: pointer.exists() and pointer.read_text() != before)
        if kill % 2:
            time.sleep(rng.uniform(0, 0.4))
        else:
            command.wait_until(is_saving)
        os.kill(command.pid, signal.SIGKILL)
        result = command.finish()
        assert result.status == -signal.SIGKILL
        assert not kill or f"Resuming from {before}" in result.out
        interrupted_saves += is_saving()
        assert all(
            load_checkpoint(path)["state_dict"] for path in project.work_dir.glob("[!.]*.pth")
        )
    assert interrupted_saves >= kill_count // 4

    project.train(*flags).assert_success()
    project.train(*flags[:2], work_dir=project.root / "whole").assert_success()
    last = f"epoch_{3 * kill_count}.pth"
    assert_same_weights(project.work_dir / last, project.root / "whole" / last)
    assert not is_saving()


@pytest.mark.slow
def test_memory_is_flat_over_500_steps_of_mixed_sizes(tmp_path):
    project = Project(tmp_path, train=50)
    project.configure(
        "train_dataloader = _base_.train_dataloader\n"
        "train_dataloader.dataset.pipeline[2] = dict(\n"
        "    type='RandomResize', scale=(128, 128), ratio_range=(0.5, 4.0), keep_ratio=True)"
    )
    project.train("--epochs", 20, *inject_fault("record_memory", "all")).assert_success()
    pages = [int(line) for line in (tmp_path / "memory.txt").read_text().split()]
    mib = [max(pages[n : n + 100]) * os.sysconf("SC_PAGE_SIZE") / 2**20 for n in range(0, 500, 100)]
    print("peak MiB in each hundred steps:", mib)
    assert len(pages) == 500
    assert mib[-1] - mib[1] < 0.03 * mib[1]
