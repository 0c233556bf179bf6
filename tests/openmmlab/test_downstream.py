"""Other projects' configs, through `swin-det train` from start to scores."""

import pytest
from mmengine.config import Config

from tests.openmmlab.detectors import NARROW
from tests.openmmlab.test_drop_in import CONFIGS
from tests.openmmlab.training.helpers import Project, load_checkpoint, read_scores

NARROW_BACKBONE = [
    f"model.backbone.{key}={value}".replace(" ", "") for key, value in NARROW.items()
]
FEW_ROIS = ["model.train_cfg.rpn_proposal.max_per_img=4", "model.test_cfg.rpn.max_per_img=4"]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, train=3, val=1)


def train(project, config, *options, flags=(), side=64):
    arguments = ["train", config, "--work-dir", project.work_dir, "--image-size", side, *flags]
    outcome = project.command(*arguments, "--cfg-options", *options)
    assert outcome.status == 0, outcome.out + outcome.err
    assert "Window attention on" in outcome.out
    return outcome


def test_child_config_overrides_dataset_backbone_and_schedule(project):
    project.config.write_text(
        "_base_ = 'swin_det::mask_rcnn_swin_t.py'\n"
        "data_root = 'data'\n"
        "model = dict(backbone=dict(arch='swinv2_t', pretrained=None))\n"
        "train_cfg = dict(max_epochs=3)\n"
    )
    interval_options = ["train_cfg.val_interval=3", "default_hooks.checkpoint.interval=3"]
    train(project, project.config, *NARROW_BACKBONE, *FEW_ROIS, *interval_options)

    weights = load_checkpoint(project.work_dir / "epoch_3.pth")["state_dict"]
    assert weights["roi_head.bbox_head.fc_cls.bias"].shape == (2 + 1,)
    assert weights["neck.lateral_convs.0.conv.weight"].shape[1] == NARROW["embed_dims"]
    assert any("logit_scale" in name for name in weights)
    assert Config.fromfile(project.work_dir / "narrow.py").param_scheduler[1].milestones == [2, 3]


def test_recipe_with_sync_batch_norm_trains_in_one_process(project):
    options = [*NARROW_BACKBONE, *FEW_ROIS, "model.backbone.pretrained=None"]
    flags = ["--data", project.data, "--epochs", 1]
    train(project, "cascade_mask_rcnn_swin_t_3x.py", *options, flags=flags, side=160)
    assert "coco/segm_mAP" in read_scores(project.work_dir)


def test_child_of_an_mmdet_config_trains(project):
    project.config.write_text(
        f"_base_ = 'mmdet::{CONFIGS[0]}'\n"
        "model = dict(backbone=dict(type='SwinBackbone', init_cfg=None))\n"
    )
    options = [*NARROW_BACKBONE, *FEW_ROIS, "model.neck.in_channels=auto"]
    train(project, project.config, *options, flags=["--data", project.data, "--epochs", 1])
    assert "coco/segm_mAP" in read_scores(project.work_dir)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS[1:])
def test_mmdets_swin_configs_train_on_another_dataset(project, name):
    backbone = ["type=SwinBackbone", "init_cfg=None", "depths=(1,1,1,1)"]
    options = [f"model.backbone.{option}" for option in backbone]
    flags = ["--data", project.data, "--epochs", 1, "--batch-size", 2]
    train(project, f"mmdet::{name}", *options, flags=flags, side=160)
    assert "coco/bbox_mAP" in read_scores(project.work_dir)
