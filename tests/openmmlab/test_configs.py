"""Opening configs, inheriting from them, and what follows from a child's changes."""

import sys
from pathlib import Path

import pytest
import torch
from mmengine.config import Config

import swin_det
from swin_det.errors import ConfigError
from swin_det.openmmlab.config.load import load_config
from tests.openmmlab import detectors

BASE = "_base_ = 'swin_det::mask_rcnn_swin_t.py'\n"
PORTABLE_BASE = "_base_ = [__import__('swin_det').config_path('mask_rcnn_swin_t.py')]\n"


@pytest.fixture
def child(tmp_path):
    def write(text, name="child.py"):
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


def build_on_meta(config):
    with torch.device("meta"):
        return detectors.build_model(config.model)


@pytest.mark.parametrize("name", ["finetune.py", "_base_/runtime.py"])
@pytest.mark.parametrize("prefix", ["", "configs/", "swin_det::"])
def test_a_shipped_config_opens_from_any_directory(prefix, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config(prefix + name).filename == swin_det.config_path(name)
    assert load_config(prefix + name.removesuffix(".py")).filename == swin_det.config_path(name)


def test_a_file_of_ones_own_wins_over_a_shipped_name(child, tmp_path, monkeypatch):
    child("mine = True", "finetune.py")
    monkeypatch.chdir(tmp_path)
    assert load_config("finetune.py").mine


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mask_rcnn_swin_tiny.py", "Did you mean 'mask_rcnn_swin_t.py'"),
        ("elsewhere/finetune.py", "no config file at elsewhere"),
        (".", "is a directory"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(ConfigError, match=message):
        load_config(name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = 1\nb = undefined", r"NameError.*line 2 of .*child\.py"),
        ("a = (", "SyntaxError"),
        ("_base_ = 'swin_det::fintune.py'", "Did you mean 'finetune.py'"),
        ("_base_ = 'mmdet::swin/none.py'", "no such file"),
        ("_base_ = 'mmnothing::a/b.py'", "'mmnothing': it is not installed"),
        ("_base_ = 'gone.py'", "gone.py"),
        ("import swin_det\n" + BASE, r"Remove the import.*__import__"),
        ("import swin_det\n_base_ = swin_det.config_path('finetune.py')", "Remove the import"),
        ("custom_imports = dict(imports=['not_a_module'])", "Cannot import not_a_module"),
    ],
)
def test_a_broken_config_is_explained(child, text, message):
    with pytest.raises(ConfigError, match=message):
        load_config(child(text))


def test_a_config_saved_with_a_byte_order_mark_and_crlf_is_the_same(tmp_path):
    text = BASE + "model = dict(backbone=dict(arch='swin_s'))\n"
    (tmp_path / "notepad.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_config(tmp_path / "notepad.py").model.backbone.arch == "swin_s"


def test_custom_modules_are_found_beside_the_config(child, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = child("", "my_project_parts.py")
    load_config(child("custom_imports = dict(imports=['my_project_parts'])"))
    assert Path(sys.modules.pop("my_project_parts").__file__).samefile(module)


@pytest.mark.parametrize("base", [BASE, PORTABLE_BASE])
def test_the_neck_follows_a_childs_backbone(child, base):
    config = Config.fromfile(child(base + "model = dict(backbone=dict(arch='swinv2_b'))"))
    model = build_on_meta(config)
    assert model.backbone.architecture.name == "swinv2_b"
    assert model.neck.in_channels == [128, 256, 512, 1024]
    assert config.model.neck.in_channels == "auto"


def test_our_parts_and_mmdets_combine(child):
    bases = ["swin_det::_base_/models/retinanet.py", "mmdet::_base_/schedules/schedule_2x.py"]
    config = Config.fromfile(child(f"_base_ = {bases}"))
    assert config.train_cfg.max_epochs == 24
    assert build_on_meta(config).neck.in_channels == [192, 384, 768]


def test_an_mmdet_base_needs_no_suffix(child):
    config = load_config(child("_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco'"))
    assert config.model.type == "RetinaNet"


def test_a_pure_python_config_inherits_from_a_package(child, tmp_path, monkeypatch):
    (tmp_path / "their_package").mkdir()
    child("", "their_package/__init__.py")
    child("epochs = 3", "their_package/base.py")
    monkeypatch.syspath_prepend(tmp_path)
    text = "from mmengine.config import read_base\nwith read_base():\n"
    assert load_config(child(text + "    from their_package.base import *")).epochs == 3


def test_the_first_of_several_necks_follows_the_backbone_of_an_mmdet_base(child):
    text = (
        "_base_ = 'mmdet::dyhead/atss_r50_fpn_dyhead_1x_coco.py'\n"
        "_base_.model.neck[0].in_channels = 'auto'\n"
        "model = dict(backbone=dict(_delete_=True, type='SwinBackbone'))"
    )
    assert build_on_meta(load_config(child(text))).neck[0].in_channels == [96, 192, 384, 768]


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("arch='swin_tiny'", "Did you mean 'swin_t'"),
        ("window=8", "Did you mean 'window_size'"),
        ("_delete_=True, type='ResNet', depth=18", "ResNet does not declare its channels"),
    ],
)
def test_a_backbone_that_cannot_work_is_explained(child, backbone, message):
    with pytest.raises(ConfigError, match=message):
        build_on_meta(load_config(child(BASE + f"model = dict(backbone=dict({backbone}))")))


@pytest.mark.parametrize(
    ("text", "scaled"),
    [
        ("", True),
        ("optim_wrapper = dict(optimizer=dict(weight_decay=0.1))", True),
        ("optim_wrapper = dict(optimizer=dict(lr=3e-4))", False),
        ("optim_wrapper = dict(optimizer=dict(lr=1e-4))", False),
        ("_base_.optim_wrapper.optimizer.lr = 3e-4", False),
        ("optim_wrapper = dict(optimizer=dict(lr=3e-4)); auto_scale_lr = dict(enable=True)", True),
    ],
)
def test_only_the_recipes_own_learning_rate_is_scaled(child, text, scaled):
    child(BASE + text)
    grandchild = Config.fromfile(child("_base_ = 'child.py'", "grandchild.py"))
    assert grandchild.auto_scale_lr.enable == scaled


def test_an_explicit_learning_rate_is_not_scaled_and_mmdets_configs_are_left_alone():
    ours = load_config("mask_rcnn_swin_t.py")
    stock = detectors.load_mmdet_config("_base_/schedules/schedule_1x.py")
    stock.auto_scale_lr.enable = True
    for config in (ours, stock):
        config.merge_from_dict({"optim_wrapper.optimizer.lr": 1e-4})
    assert (ours.auto_scale_lr.enable, stock.auto_scale_lr.enable) == (False, True)
