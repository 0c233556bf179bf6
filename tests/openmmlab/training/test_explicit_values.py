"""What the user wrote is what runs, and resuming resolves to the same config."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swin_det.data import DatasetOptions
from swin_det.errors import ConfigError
from swin_det.model_zoo import list_config_names
from swin_det.openmmlab.config import data, recorded, validate
from swin_det.openmmlab.config.options import (
    DatasetSummary,
    EvalOptions,
    HardwareInfo,
    TrainOptions,
)
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.resolve import resolve_test_config, resolve_train_config
from swin_det.openmmlab.config.tree import get_by_path, iter_config_items

CPU, GPU = HardwareInfo(core_count=2), HardwareInfo("cuda", 1, 16, 80.0, "bfloat16")
SUMMARY = DatasetSummary(
    sample_count=40, classes=("a", "b"), max_instances=300, detection_limit=600
)
MAX_DETECTIONS = "model.test_cfg.rcnn.max_per_img"

# Each includes the value of the shipped recipe, which the user may repeat.
OVERRIDES = st.fixed_dictionaries(
    {},
    optional={
        MAX_DETECTIONS: st.sampled_from([5, 100, 900]),
        "model.test_cfg.rpn.max_per_img": st.sampled_from([50, 200, 1000]),
        "model.train_cfg.rcnn.sampler.num": st.sampled_from([16, 128, 512]),
        "optim_wrapper.optimizer.lr": st.sampled_from([1e-4, 2.5e-4, 0.01]),
        "optim_wrapper.accumulative_counts": st.integers(1, 4),
        "train_cfg.max_epochs": st.integers(1, 40),
        "train_cfg.val_interval": st.integers(1, 5),
        "train_dataloader.batch_size": st.integers(1, 8),
        "train_dataloader.num_workers": st.integers(0, 3),
        "default_hooks.logger.interval": st.sampled_from([7, 50]),
        "log_processor.window_size": st.sampled_from([7, 50]),
        "randomness.seed": st.integers(0, 9),
    },
)
SUMMARIES = st.builds(
    DatasetSummary,
    sample_count=st.integers(8, 5000),
    classes=st.permutations(["a", "b", "c"]).map(tuple),
    max_instances=st.integers(1, 900),
    detection_limit=st.sampled_from([100, 1800]),
    long_side=st.integers(100, 3000),
    small_object_ratio=st.floats(0.005, 0.5),
)
BASES = st.sampled_from(["finetune.py", "mask_rcnn_swin_t.py"])


@functools.cache
def load_child(text="", base="finetune.py"):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "child.py")
        path.write_text(f"_base_ = {base if '::' in base else 'swin_det::' + base!r}\n{text}")
        return LoadedConfig.load(path)


def format_config(overrides):
    tree = {}
    for path, value in overrides.items():
        *parents, key = path.split(".")
        functools.reduce(lambda node, name: node.setdefault(name, {}), parents, tree)[key] = value
    return "\n".join(f"{key} = {value!r}" for key, value in tree.items())


def resolve(source, summary=SUMMARY, hardware=CPU, recorded_config=None, **options):
    return resolve_train_config(source, TrainOptions(**options), summary, hardware, recorded_config)


@given(BASES, OVERRIDES, st.booleans(), SUMMARIES, st.sampled_from([CPU, GPU]))
def test_explicit_values_are_kept_and_resolving_twice_changes_nothing(
    base, overrides, is_in_file, summary, hardware
):
    source = load_child(format_config(overrides) if is_in_file else "", base)
    config = resolve(source, summary, hardware, cfg_options={} if is_in_file else overrides)
    assert {path: get_by_path(config, path) for path in overrides} == overrides
    all_paths = frozenset(dict(iter_config_items(config)))
    assert resolve(LoadedConfig(config, explicit_paths=all_paths), summary, hardware) == config


@given(
    BASES,
    OVERRIDES,
    SUMMARIES,
    SUMMARIES,
    st.sampled_from([None, 200]),
    st.permutations([CPU, GPU]),
)
def test_resuming_keeps_the_resolved_values(
    base, overrides, summary, later_summary, size, hardware
):
    source = load_child("", base)
    options = TrainOptions(
        cfg_options=overrides, image_size=size, seed=overrides.get("randomness.seed", 3)
    )
    config = resolve_train_config(source, options, summary, hardware[0])
    stored = dict(config, flags=recorded.serialize_options(options))
    restored = recorded.restore_options(
        TrainOptions(), source, dict(config=stored, seed=options.seed)
    )
    assert resolve_train_config(source, restored, summary, hardware[0], stored) == config

    changed = resolve_train_config(source, restored, later_summary, hardware[1], stored)
    for path in ("model", "train_cfg", "train_dataloader.batch_size", "train_dataloader.dataset"):
        assert get_by_path(changed, path) == get_by_path(config, path)
    assert changed["optim_wrapper"]["optimizer"] == config["optim_wrapper"]["optimizer"]


def test_resuming_keeps_the_recipe_that_the_run_started_with():
    # This COCO recipe has none of the settings for short runs, as finetune.py had none in 0.1.0.
    stored = resolve(load_child("", "mask_rcnn_swin_t.py"))
    config = resolve(load_child(), recorded_config=stored)
    assert config["model"] == stored["model"]
    for path in ("clip_grad", "paramwise_cfg", "optimizer.betas"):
        path = f"optim_wrapper.{path}"
        assert get_by_path(config, path) == get_by_path(stored, path)
        assert get_by_path(config, path) != get_by_path(resolve(load_child()), path)
    child = load_child("optim_wrapper = dict(clip_grad=dict(max_norm=5))")
    assert resolve(child, recorded_config=stored)["optim_wrapper"]["clip_grad"] == dict(max_norm=5)


@pytest.mark.parametrize("name", list_config_names())
def test_no_value_of_a_shipped_config_counts_as_explicit(name):
    assert LoadedConfig.load(name).explicit_paths == frozenset()


@pytest.mark.parametrize(
    "text",
    [
        "model = dict(test_cfg=dict(rcnn=dict(max_per_img=100)))",
        "model = {}\nmodel['test_cfg'] = dict(rcnn={'max_per_img': 100})",
        "_base_.model.test_cfg.rcnn.max_per_img = 100",
        "_base_.model.test_cfg.rcnn.update(max_per_img=100)",
    ],
)
def test_a_limit_that_repeats_the_recipes_is_explicit(text):
    config = resolve(load_child(text))
    assert get_by_path(config, MAX_DETECTIONS) == 100
    assert get_by_path(config, "model.test_cfg.rpn.max_per_img") == 4096
    assert "300 instances" in next(validate.iter_config_warnings(config, SUMMARY))


def test_an_explicit_warm_up_and_explicit_milestones_are_kept():
    text = "_base_.param_scheduler[0].end = 90\n_base_.param_scheduler[1].milestones = [9, 20]"
    source = load_child(f"{text}\ntrain_cfg = dict(max_epochs=24)", "mask_rcnn_swin_t.py")
    warmup, decay = resolve(source)["param_scheduler"]
    assert (warmup["end"], decay["milestones"], decay["end"]) == (90, [9, 20], 24)


def test_testing_keeps_an_explicit_limit_unless_training_overrode_it():
    source = load_child("model = dict(test_cfg=dict(rcnn=dict(max_per_img=5)))")
    stored = resolve(load_child())

    def get_limit(recorded_config):
        config = resolve_test_config(source, EvalOptions(), SUMMARY, CPU, recorded_config)
        return get_by_path(config, MAX_DETECTIONS)

    assert get_limit(stored) == 5
    assert get_limit(dict(stored, flags=dict(cfg_options=[(MAX_DETECTIONS, 600)]))) == 600
    assert get_limit(dict(stored, limits_follow_data=True)) == 600  # As e3be4bf recorded it.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(epochs=3, cfg_options={"train_cfg.max_epochs": 5}), "max_epochs to 5"),
        (dict(cfg_options={"model.roi_head.bbox_head.num_classes": 7}), "num_classes to 7"),
        (
            dict(
                dataset=DatasetOptions(data=Path("data")),
                cfg_options={"train_dataloader.dataset.ann_file": "other.json"},
            ),
            "conflicts with --data",
        ),
        (dict(amp=True, cfg_options={"optim_wrapper.type": "ApexOptimWrapper"}), "cannot replace"),
    ],
)
def test_conflicting_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        resolve(load_child(), replace(SUMMARY, sources=dict(train=dict(ann_file="a"))), **options)


def test_explicit_files_are_read_under_a_top_level_data_root():
    source = load_child(
        "data_root = 'mine'\n"
        "train_dataloader = dict(dataset=dict(ann_file='fold_0.json'))\n"
        "val_dataloader = dict(dataset=dict(ann_file='fold_1.json'))"
    )
    config = data.propagate_dataset_paths(source).values
    assert data.get_overridden_data_root(config) is None
    datasets = [config[f"{stage}_dataloader"]["dataset"] for stage in ("train", "val", "test")]
    assert [dataset["data_root"] for dataset in datasets] == ["mine"] * 3
    assert [dataset["ann_file"] for dataset in datasets] == ["fold_0.json", *["fold_1.json"] * 2]
    for key in ("val_evaluator", "test_evaluator"):
        assert Path(config[key]["ann_file"]) == Path("mine/fold_1.json")


def test_the_split_name_is_that_of_the_data_that_is_read():
    def select(source, split):
        source, split = data.select_test_split(source, split, has_data_flags=False)
        return split, Path(source.values["test_dataloader"]["dataset"]["ann_file"]).stem

    assert select(load_child(), None) == ("val", "instances_val2017")
    with pytest.raises(ConfigError, match="reads the validation data"):
        select(load_child(), "test")
    source = load_child("test_dataloader = dict(dataset=dict(ann_file='held_out.json'))")
    assert select(source, None) == select(source, "test") == ("test", "held_out")
    assert select(source, "val") == ("val", "instances_val2017")


def test_a_model_without_a_mask_head_is_scored_on_boxes():
    config = resolve(load_child("model = dict(roi_head=dict(mask_head=None))"))
    assert config["val_evaluator"]["metric"] == ["bbox"]
    config["default_hooks"]["checkpoint"]["save_best"] = "coco/segm_mAP"
    with pytest.raises(ConfigError, match="does not compute"):
        validate.require_known_best_key(config)


def test_a_stock_config_has_no_likely_typos():
    source = load_child("val_pipeline = []", "mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py")
    assert list(validate.iter_likely_typos({}, source)) == []


@pytest.mark.parametrize(
    ("text", "hardware", "amp", "dtype"),
    [
        ("", GPU, None, "bfloat16"),
        ("", GPU, False, None),
        ("", HardwareInfo(amp_dtype="bfloat16"), None, None),
        ("amp = False", GPU, None, None),
        ("optim_wrapper = dict(type='OptimWrapper')", GPU, None, None),
    ],
)
def test_finetuning_uses_mixed_precision_on_a_gpu(text, hardware, amp, dtype):
    assert (
        resolve(load_child(text), hardware=hardware, amp=amp)["optim_wrapper"].get("dtype") == dtype
    )


@pytest.mark.parametrize(("sample_count", "expected"), [(117_266, [12, 6]), (13, [4, 2])])
def test_a_gpu_gets_enough_workers(sample_count, expected):
    config = resolve(load_child(), replace(SUMMARY, sample_count=sample_count), GPU)
    assert [config[f"{stage}_dataloader"]["num_workers"] for stage in ("train", "val")] == expected


def test_a_custom_key_with_dots_can_be_overridden():
    path = "optim_wrapper.paramwise_cfg.custom_keys"
    actual = get_by_path(
        resolve(load_child(), cfg_options={f"{path}.shared_fcs.0.lr_mult": 2}), path
    )
    assert actual == get_by_path(load_child().values, path) | {"shared_fcs.0": dict(lr_mult=2)}


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("optim_wrapper.clip_grad", False),
        ("optim_wrapper.clip_grad.max_norm", 0),
        ("optim_wrapper.paramwise_cfg.custom_keys.fc_cls.lr_mult", -1),
        ("model.train_cfg.rcnn.max_mask_rois", 0),
        ("model.train_cfg.rcnn.sampler.pos_fraction", 2),
        ("model.train_cfg.rpn.assigner.pos_iou_thr", 5),
        ("freeze_first_stage", "no"),
    ],
)
def test_an_invalid_recipe_value_is_refused(path, value):
    with pytest.raises(ConfigError, match=f"^{path} "):
        validate.require_trainable(load_child().with_options({path: value}).values)
