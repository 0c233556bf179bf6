import copy
import functools
from pathlib import Path

import mmdet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from mmengine.optim import OptimWrapper
from mmengine.registry import PARAM_SCHEDULERS

from swin_det.errors import ConfigError
from swin_det.model_zoo import list_config_names
from swin_det.openmmlab.config import validate
from swin_det.openmmlab.config.dump import TextSafeConfig, dump_config
from swin_det.openmmlab.config.options import (
    DatasetSummary,
    EvalOptions,
    HardwareInfo,
    TrainOptions,
)
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.resolve import resolve_test_config, resolve_train_config
from swin_det.openmmlab.config.tree import get_by_path, iter_config_dicts, merge_options

MMDET_CONFIGS = Path(mmdet.__file__).parent / ".mim" / "configs"
COCO, FINETUNE = "mask_rcnn_swin_t.py", "finetune.py"
SOURCE = dict(ann_file="/data/a.json", data_prefix=dict(img="/data"))
SOURCES = dict.fromkeys(("train", "val", "test"), SOURCE)
CPU, GPU = HardwareInfo(core_count=2), HardwareInfo("cuda", 1, 8, 24.0, "bfloat16")


@functools.cache
def load_cached(name):
    return LoadedConfig.load(MMDET_CONFIGS / name if "/" in name else name)


def resolve(name, hardware=CPU, data=None, **flags):
    data = dict(sample_count=117_266, classes=("a", "b", "c"), sources=SOURCES) | (data or {})
    return resolve_train_config(
        load_cached(name), TrainOptions(**flags), DatasetSummary(**data), hardware
    )


def get_lr(config):
    return config["optim_wrapper"]["optimizer"]["lr"]


def simulate_lr_schedule(config, epoch_steps):
    """By mmengine's own schedulers."""
    optimizer = OptimWrapper(torch.optim.SGD([torch.zeros(1)], lr=get_lr(config)))
    defaults = dict(optimizer=optimizer, epoch_length=epoch_steps)
    schedulers = [
        PARAM_SCHEDULERS.build(s, default_args=defaults) for s in config["param_scheduler"]
    ]
    lrs = []
    for step in range(1, config["train_cfg"]["max_epochs"] * epoch_steps + 1):
        lrs.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        for scheduler in schedulers:
            if not scheduler.by_epoch or step % epoch_steps == 0:
                scheduler.step()
    return lrs


@pytest.mark.parametrize("name", list_config_names())
def test_every_shipped_config_is_resolved_once_and_left_unchanged(name):
    before = copy.deepcopy(load_cached(name))
    resolved = resolve(name)
    assert load_cached(name) == before
    auto_keys = {
        key
        for node in iter_config_dicts(resolved)
        for key, value in node.items()
        if value == "auto"
    }
    assert auto_keys <= {"in_channels", "save_best"}
    summary = DatasetSummary(sample_count=117_266, classes=("a", "b", "c"), sources=SOURCES)
    assert resolve_train_config(LoadedConfig(resolved), TrainOptions(), summary, CPU) == resolved


def test_the_published_recipe_is_kept_on_coco_at_batch_16():
    resolved = resolve(
        COCO, HardwareInfo("cuda", world_size=8), dict(max_instances=300, detection_limit=600)
    )
    assert get_lr(resolved) == 1e-4
    assert resolved["param_scheduler"] == load_cached(COCO).values["param_scheduler"]
    assert resolved["model"]["test_cfg"] == load_cached(COCO).values["model"]["test_cfg"]
    assert resolved["train_dataloader"]["dataset"]["filter_cfg"]["filter_empty_gt"]


@pytest.mark.parametrize(
    ("ranks", "flags", "expected"),
    [
        (1, {}, 1.25e-5),
        (2, dict(batch_size=4), 5e-5),
        (2, dict(accumulate=4), 1e-4),
        (1, dict(cfg_options={"optim_wrapper.accumulative_counts": 2}), 2.5e-5),
        (1, dict(cfg_options={"optim_wrapper.optimizer.lr": 1e-4}), 1e-4),
        (1, dict(cfg_options={"optim_wrapper.optimizer.lr": 8e-4}, auto_scale_lr=True), 1e-4),
        (1, dict(auto_scale_lr=True), 1.25e-5),
    ],
)
def test_the_learning_rate_follows_the_batch_unless_it_is_explicit(ranks, flags, expected):
    assert get_lr(resolve(COCO, HardwareInfo(world_size=ranks), **flags)) == pytest.approx(expected)


@given(
    name=st.sampled_from([COCO, FINETUNE]),
    samples=st.integers(1, 60),
    epochs=st.integers(1, 20),
    batch_size=st.integers(1, 4),
)
def test_warm_up_ends_within_a_tenth_of_the_run(name, samples, epochs, batch_size):
    resolved = resolve(name, data=dict(sample_count=samples), epochs=epochs, batch_size=batch_size)
    lrs = simulate_lr_schedule(resolved, -(-samples // batch_size))
    assert lrs[len(lrs) // 10] == pytest.approx(get_lr(resolved))
    assert max(lrs) == pytest.approx(get_lr(resolved))
    assert min(lrs) > 0


@pytest.mark.parametrize("flags", [dict(epochs=36), dict(cfg_options={"train_cfg.max_epochs": 36})])
def test_milestones_follow_the_epochs(flags):
    decay = resolve(COCO, **flags)["param_scheduler"][1]
    assert (decay["milestones"], decay["end"]) == ([24, 33], 36)


@given(samples=st.integers(10, 10_000), hardware=st.sampled_from([CPU, GPU]))
def test_finetuning_suits_any_size_of_dataset(samples, hardware):
    resolved = resolve(FINETUNE, hardware, dict(sample_count=samples))
    loop, batch_size = resolved["train_cfg"], resolved["train_dataloader"]["batch_size"]
    assert 1 <= batch_size <= min(8, samples // 4)
    assert loop["max_epochs"] * -(-samples // batch_size) >= 300
    assert loop["max_epochs"] * samples <= (12 * 10_000 if hardware is GPU else 30_000)
    assert 1 <= loop["val_interval"] <= max(1, loop["max_epochs"] // 2)
    assert resolved["train_dataloader"]["dataset"]["filter_cfg"] is None


@pytest.mark.parametrize(
    ("hardware", "data", "side"),
    [
        (CPU, dict(long_side=800), 384),
        (GPU, dict(long_side=800), 800),
        (GPU, dict(long_side=4000), 1024),
        (CPU, dict(long_side=4000, small_object_ratio=0.025), 800),
        (CPU, dict(long_side=1000, small_object_ratio=0.001), 1333),
        (CPU, dict(long_side=4000, small_object_ratio=0.001), 768),  # The size of each crop.
    ],
)
def test_finetuning_chooses_an_image_size(hardware, data, side):
    resolved = resolve(FINETUNE, hardware, data)
    assert {node["scale"] for node in iter_config_dicts(resolved) if "scale" in node} == {
        (side, side)
    }


def test_image_size_keeps_augmentations_in_proportion():
    resolved = resolve("mask_rcnn_swin_t_3x.py", image_size=400)
    assert get_by_path(resolved, "test_dataloader.dataset.pipeline.1.scale") == (400, 400)
    scales = next(
        node["scales"]
        for node in iter_config_dicts(resolved["train_dataloader"])
        if "scales" in node
    )
    assert (min(scales), max(scales)) == ((240, 240), (400, 400))


def test_finetuning_limits_follow_crowded_images():
    model = resolve(FINETUNE, data=dict(max_instances=300, detection_limit=600))["model"]
    assert model["test_cfg"]["rcnn"]["max_per_img"] == 600
    assert model["test_cfg"]["rpn"]["max_per_img"] >= 600
    assert model["train_cfg"]["rpn_proposal"]["max_per_img"] >= 600
    assert model["train_cfg"]["rcnn"]["sampler"]["num"] >= 600
    key = "model.test_cfg.rcnn.max_per_img"
    explicit = resolve(FINETUNE, data=dict(detection_limit=600), cfg_options={key: 150})
    assert get_by_path(explicit, key) == 150


@pytest.mark.parametrize(
    ("name", "heads"),
    [
        ("cascade_mask_rcnn_swin_t_3x.py", 4),
        ("retinanet_swin_t.py", 1),
        ("dino/dino-5scale_swin-l_8xb2-12e_coco.py", 1),
        ("rtmdet/rtmdet_l_swin_b_4xb32-100e_coco.py", 1),
    ],
)
def test_classes_reach_every_head(name, heads):
    resolved = resolve(name, image_size=320, epochs=2)
    assert [
        n["num_classes"] for n in iter_config_dicts(resolved["model"]) if "num_classes" in n
    ] == [3] * heads
    assert resolved["val_evaluator"]["type"] == "SwinCocoMetric"


def test_classes_reach_query_based_heads():
    name = "mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco.py"
    resolved = resolve(name, epochs=1, data=dict(sample_count=200))
    head = resolved["model"]["panoptic_head"]
    assert (head["num_things_classes"], head["loss_cls"]["class_weight"]) == (3, [1, 1, 1, 0.1])
    assert resolved["train_cfg"]["max_iters"] == 100
    with pytest.raises(ConfigError, match="only boxes"):
        resolve(name, data=dict(has_masks=False))


@pytest.mark.parametrize("name", [FINETUNE, "cascade_mask_rcnn_swin_t_3x.py"])
def test_box_only_data_trains_a_box_detector(name):
    resolved = resolve(name, data=dict(has_masks=False))
    assert "mask_head" not in resolved["model"]["roi_head"]
    assert not any(node.get("with_mask") for node in iter_config_dicts(resolved))
    assert resolved["val_evaluator"]["metric"] == ["bbox"]


@pytest.mark.parametrize(
    ("hardware", "wrapper", "dtype", "workers"),
    [
        (CPU, "OptimWrapper", None, 0),
        (HardwareInfo(core_count=16, amp_dtype="bfloat16"), "SwinAmpOptimWrapper", "bfloat16", 2),
        (HardwareInfo("cuda", 1, 4, 16.0, "float16"), "SwinAmpOptimWrapper", "float16", 3),
    ],
)
def test_precision_and_workers_fit_the_machine(hardware, wrapper, dtype, workers):
    resolved = resolve(COCO, hardware, amp=True)
    assert (resolved["optim_wrapper"]["type"], resolved["optim_wrapper"].get("dtype")) == (
        wrapper,
        dtype,
    )
    assert resolved["train_dataloader"]["num_workers"] == workers
    assert resolved["train_dataloader"]["persistent_workers"] == (workers > 0)


def test_testing_follows_the_checkpoint_unless_a_flag_overrides():
    options = {"model.data_preprocessor.mean": [1, 2, 3]}
    trained = resolve(FINETUNE, data=dict(has_masks=False), image_size=200, cfg_options=options)
    summary = DatasetSummary(classes=("y",), sources=dict(test=SOURCE))

    def resolve_for_test(**flags):
        given = (load_cached(COCO), EvalOptions(**flags), summary, CPU)
        return resolve_test_config(*given, recorded=trained, classes=("z", "y"))

    config = resolve_for_test()
    assert get_by_path(config, "test_dataloader.dataset.metainfo.classes") == ["z", "y"]
    assert get_by_path(config, "model.data_preprocessor.mean") == [1, 2, 3]
    assert get_by_path(config, "model.roi_head.mask_head") is None
    scale = "test_dataloader.dataset.pipeline.1.scale"
    assert get_by_path(config, scale) == (200, 200)
    assert get_by_path(resolve_for_test(image_size=96), scale) == (96, 96)


def test_no_type_is_copied_from_a_checkpoint():
    malicious = dict(type="builtins.print")
    trained = resolve(COCO)
    trained["model"]["data_preprocessor"].update(malicious, mean=malicious, std=[malicious])
    trained["test_dataloader"]["dataset"]["pipeline"][1]["scale"] = malicious
    inputs = (load_cached(COCO), EvalOptions(), DatasetSummary(), CPU)
    resolved = resolve_test_config(*inputs, recorded=trained)
    assert "builtins" not in repr(resolved)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.1}, "no `lr`"),
        ({"optim_wrapper.optimizer.lr": "fast"}, "expected a number"),
        ({"train_cfg.max_epochs": "many"}, "max_epochs must be a positive integer"),
        ({"train_cfg.val_interval": 0}, "val_interval must be"),
        ({"val_dataloader.batch_size": "auto"}, "batch_size must be"),
        ({"val_dataloader": None}, "all three to None"),
        ({"optim_wrapper": None}, "cannot train"),
        ({"test_evaluator": None}, "cannot test"),
    ],
)
def test_a_setting_that_cannot_work_is_named(options, message):
    def check(options):
        validate.require_valid_options(options, load_cached(FINETUNE).values)
        validate.require_trainable(merge_options(load_cached(FINETUNE).values, options))
        validate.require_testable(merge_options(load_cached(FINETUNE).values, options))

    check({"param_scheduler.0.end": "5%", "randomness.seed": 1, "train_cfg.max_epochs": 3})
    with pytest.raises(ConfigError, match=message):
        check(options)


TEMPLATES = [
    "{{fileDirname}}",
    "{{$HOME:x}}",
    "{{_base_.x}}",
    "{{{",
    "\\{{",
    "a'b\"c",
    "\n",
    "榛子",
]


@given(st.lists(st.lists(st.sampled_from(TEMPLATES) | st.text()).map(" ".join), min_size=1))
def test_any_class_name_survives_the_dumped_config(tmp_path_factory, names):
    directory = tmp_path_factory.mktemp("dump")
    dump_config(TextSafeConfig(dict(metainfo=dict(classes=names), name=names[0])), directory)
    loaded = Config.fromfile(directory / "config.py")
    assert (loaded.metainfo.classes, loaded.name) == (names, names[0])


def test_the_dump_never_replaces_a_file_of_the_users(tmp_path):
    own = tmp_path / "mine.py"
    own.write_text("width = 1\n")
    for _ in range(2):
        dump_config(TextSafeConfig(dict(width=2), filename=own), tmp_path)
    assert own.read_text() == "width = 1\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.py", "mine_resolved.py"]
