"""Each option of mmengine's `CheckpointHook` takes effect, and the run can still be resumed."""

import hashlib

import pytest

from swin_det.checkpoint import find_checkpoint
from swin_det.errors import ConfigError
from swin_det.openmmlab.training.checkpoint_files import CheckpointNames
from swin_det.openmmlab.training.checkpoint_hook import SwinCheckpointHook
from tests.openmmlab.training.helpers import (
    Project,
    assert_same_weights,
    inject_fault,
    load_checkpoint,
)

OPTIONS = dict(
    out_dir="storage",
    filename_tmpl="model_{:03}.pth",
    interval=1,
    max_keep_ckpts=2,
    save_param_scheduler=False,
    published_keys=["meta", "state_dict"],
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run in the default work dir, stopped in its second epoch of three and then resumed."""
    project = Project(tmp_path_factory.mktemp("options"), train=4, val=1)
    project.train("--epochs", 3).assert_success()
    project.configure(f"default_hooks = dict(checkpoint={OPTIONS})")
    command = ["train", project.config, "--data", project.data, "--image-size", 64, "--epochs", 3]
    assert project.command(*command, *inject_fault("raise_sigterm", 3)).status == 143
    assert "after step 3" in project.command(*command, "--resume").assert_success().out
    return project


@pytest.fixture
def output_directory(project):
    return project.root / "storage" / "narrow"


def test_checkpoints_have_the_requested_directory_and_names(project, output_directory):
    best, *periodic = project.list_checkpoints(output_directory)
    assert periodic == ["model_002.pth", "model_003.pth"]
    (work_dir,) = (project.root / "work_dirs").iterdir()
    assert project.list_checkpoints(work_dir) == []
    assert (work_dir / "metrics.json").exists()
    assert find_checkpoint(work_dir) == output_directory / best
    assert find_checkpoint(work_dir, prefer="last") == output_directory / "model_003.pth"


def test_resuming_without_scheduler_states_is_exact(project, output_directory):
    assert "param_schedulers" not in load_checkpoint(output_directory / "model_003.pth")
    assert_same_weights(output_directory / "model_003.pth", project.root / "run/epoch_3.pth")


def test_last_and_best_checkpoints_are_published(project, output_directory):
    best, last = sorted((output_directory / "published").iterdir())
    assert best.name.startswith("best_")
    assert last.name == f"model_003-{hashlib.sha256(last.read_bytes()).hexdigest()[:8]}.pth"
    assert list(load_checkpoint(last)) == ["meta", "state_dict"]
    assert str(project.root) not in repr(load_checkpoint(last)["meta"])


@pytest.mark.parametrize("work_dir", ["work_dirs/narrow", "other/narrow"])
def test_new_run_does_not_replace_the_checkpoints(project, output_directory, work_dir):
    expected = (output_directory / "model_003.pth").read_bytes()
    project.train("--epochs", 3, work_dir=work_dir).assert_error("of an earlier run")
    assert (output_directory / "model_003.pth").read_bytes() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_keep_ckpt=1), "Did you mean 'max_keep_ckpts'"),
        (dict(out_dir="s3://bucket"), "remote storage"),
        (dict(backend_args=dict(backend="petrel")), "remote storage"),
        *(
            (dict(filename_tmpl=template), "filename_tmpl")
            for template in ("a.pth", "{}.pt", "a/{}.pth", "{x}.pth", "iter_{}.pth", "best_{}.pth")
        ),
    ],
)
def test_unusable_option_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        SwinCheckpointHook(**options)


def test_only_names_that_the_template_produces_are_listed(tmp_path):
    for name in ("v2007.pth", "v27.pth", "v2007.pth.bak", "iter_5.pth", "epoch_1.pth"):
        (tmp_path / name).touch()
    found = CheckpointNames("epoch", "v2{:03}.pth").iter_checkpoints(tmp_path)
    assert [(path.name, unit, count) for path, unit, count in found] == [
        ("iter_5.pth", "iter", 5),
        ("v2007.pth", "epoch", 7),
    ]


@pytest.mark.parametrize(
    ("options", "key", "expected"),
    [
        ({}, "coco/bbox_mAP", "high"),
        ({}, "val/loss", "low"),
        (dict(less_keys=["error"]), "count/error", "low"),
        (dict(rule="less"), "coco/bbox_mAP", "low"),
    ],
)
def test_automatic_best_key_follows_its_rule(tmp_path, options, key, expected):
    hook = SwinCheckpointHook(save_best="auto", **options)
    for name, score in dict(low=0.1, high=0.9).items():
        hook._update_best(key, score, tmp_path / name)
    assert hook.best[key][1].name == expected
