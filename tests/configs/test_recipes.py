"""Our recipes against the ones that ship inside mmdet."""

import copy
import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.datasets import CocoDataset
from mmdet.evaluation import CocoMetric
from mmdet.registry import DATASETS, METRICS, MODELS, TASK_UTILS, TRANSFORMS
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope
from mmengine.runner import Runner

from swin_det.openmmlab.config.load import load_config
from tests.openmmlab import detectors

STOCK_RECIPES = {
    "mask_rcnn_swin_t.py": "swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py",
    "mask_rcnn_swin_t_3x.py": "swin/mask-rcnn_swin-t-p4-w7_fpn_ms-crop-3x_coco.py",
}
STOCK_HEADS = {
    "mask_rcnn_swin_t.py": "_base_/models/mask-rcnn_r50_fpn.py",
    "faster_rcnn_swin_t.py": "_base_/models/faster-rcnn_r50_fpn.py",
    "retinanet_swin_t.py": "_base_/models/retinanet_r50_fpn.py",
}
# Settings that change no result: where files are read from, and how fast.
IGNORED = {"backend_args", "num_workers", "persistent_workers", "debug", "conv_cfg"}
# These do not inherit from the stock classes. tests/openmmlab/datasets compares their results.
REWRITTEN = {"SwinCocoDataset": CocoDataset, "SwinCocoMetric": CocoMetric}


def normalize_config(setting):
    """A config with each type replaced by its mmdet ancestor, and default arguments left out."""
    if isinstance(setting, list | tuple):
        return [normalize_config(item) for item in setting]
    if not isinstance(setting, dict):
        return setting
    values = {key: normalize_config(value) for key, value in setting.items() if key not in IGNORED}
    registries = (MODELS, TASK_UTILS, TRANSFORMS, DATASETS, METRICS)
    config_type = next(filter(None, (r.get(setting.get("type", "_")) for r in registries)), None)
    if config_type is None:
        return values
    mro = REWRITTEN.get(config_type.__name__, config_type).__mro__
    ancestors = [cls for cls in mro if not cls.__module__.startswith("swin_det")]
    defaults = inspect.signature(ancestors[0]).parameters
    kept = {k: v for k, v in values.items() if k not in defaults or defaults[k].default != v}
    return {**kept, "type": ancestors[0]}


@pytest.fixture(scope="module")
def pair():
    ours = load_config("mask_rcnn_swin_t.py")
    stock = detectors.load_mmdet_config(STOCK_RECIPES["mask_rcnn_swin_t.py"])
    return SimpleNamespace(
        our_config=ours,
        stock_config=stock,
        ours=detectors.build_initialized_model(ours),
        stock=detectors.build_model(stock.model),
    )


def test_losses_match_with_the_same_weights_batch_and_draws(pair):
    detectors.assert_same_losses(pair.ours, pair.stock, detectors.make_batch(160, 203))


def test_losses_match_on_real_images_through_each_recipes_own_pipeline(pair, real_data):
    def load_first_batch(config):
        dataset = copy.deepcopy(config.train_dataloader.dataset)
        dataset.data_root = str(real_data / "tiny_coco")
        dataset.pipeline[2].scale = (320, 192)
        init_default_scope("mmdet")
        samples = DATASETS.build(dataset)
        np.random.seed(0)
        batch = [samples[0], samples[1]]
        return {key: [sample[key] for sample in batch] for key in batch[0]}

    batches = load_first_batch(pair.our_config), load_first_batch(pair.stock_config)
    detectors.assert_same_losses(pair.ours, pair.stock, *batches)


def test_every_parameter_has_the_same_lr_and_decay(pair):
    expected = detectors.get_parameter_settings(pair.stock, pair.stock_config)
    assert {setting["weight_decay"] for setting in expected.values()} == {0, 0.05}
    assert detectors.get_parameter_settings(pair.ours, pair.our_config) == expected


@pytest.mark.parametrize(("ours", "stock"), STOCK_RECIPES.items())
def test_data_schedule_and_evaluation_are_the_published_ones(ours, stock):
    ours, stock = load_config(ours), detectors.load_mmdet_config(stock)
    for split in ("train", "val", "test"):
        for key in (f"{split}_dataloader", f"{split}_cfg", f"{split}_evaluator"):
            assert normalize_config(ours.get(key)) == normalize_config(stock.get(key)), key
    assert ours.param_scheduler == stock.param_scheduler
    assert ours.optim_wrapper.optimizer == stock.optim_wrapper.optimizer
    assert ours.model.backbone.drop_path_rate == stock.model.backbone.drop_path_rate


@pytest.mark.parametrize(("ours", "stock"), STOCK_HEADS.items())
def test_heads_and_their_settings_are_mmdets(ours, stock):
    ours, stock = load_config(ours).model, detectors.load_mmdet_config(stock).model
    for model in (ours, stock):
        del model["backbone"], model.neck["in_channels"]
        model.neck.pop("start_level", None)  # Our backbone leaves that stage out instead.
    assert normalize_config(ours) == normalize_config(stock)


def test_box_only_data_is_mmdets():
    ours = load_config("faster_rcnn_swin_t.py")
    stock = detectors.load_mmdet_config("_base_/datasets/coco_detection.py")
    for key in ("train_dataloader", "val_dataloader", "test_dataloader"):
        assert normalize_config(ours[key]) == normalize_config(stock[key])
    assert ours.val_evaluator.metric == ours.test_evaluator.metric == ["bbox"]


@pytest.mark.parametrize(("ranks", "expected"), [(8, 1e-4), (1, 1e-4 / 8)])
def test_lr_is_the_published_one_at_batch_16_under_mmengines_runner(ranks, expected):
    config = load_config("mask_rcnn_swin_t.py")
    wrapper = detectors.build_optimizer(torch.nn.Linear(1, 1), config)
    runner = SimpleNamespace(
        _train_dataloader=config.train_dataloader,
        world_size=ranks,
        logger=MMLogger.get_current_instance(),
        param_schedulers=None,
    )
    Runner.scale_lr(runner, wrapper, config.auto_scale_lr)
    assert wrapper.optimizer.param_groups[0]["lr"] == pytest.approx(expected)
