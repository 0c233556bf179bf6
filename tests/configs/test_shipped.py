"""Every shipped config builds, trains and predicts, and is what the docs say it is."""

import re
from pathlib import Path

import pytest
import timm
import torch

from swin_det.model_zoo import get_imagenet_weights, list_config_names
from swin_det.openmmlab.config.load import load_config
from tests.openmmlab import detectors

PUBLISHED_MILLIONS = {
    "mask_rcnn_swin_t.py": 48,
    "mask_rcnn_swin_t_3x.py": 48,
    "mask_rcnn_swin_s_3x.py": 69,
    "cascade_mask_rcnn_swin_t_3x.py": 86,
    "cascade_mask_rcnn_swin_s_3x.py": 107,
    "cascade_mask_rcnn_swin_b_3x.py": 145,
}
RECIPES = [name for name in list_config_names() if "swin" in name]


def build_on_meta(name):
    with torch.device("meta"):
        return detectors.build_model(load_config(name).model)


def count_parameters_in_millions(name):
    return sum(parameter.numel() for parameter in build_on_meta(name).parameters()) / 1e6


def shrink_model(model):
    """A narrow backbone and few RoIs, with every detection kept."""
    model.backbone.update(detectors.NARROW)
    stages = model.train_cfg.get("rcnn", [])
    for stage in stages if isinstance(stages, list) else [stages]:
        stage.sampler.num = 8
    model.test_cfg.get("rpn", {}).update(max_per_img=8)
    model.test_cfg.get("rcnn", model.test_cfg).update(score_thr=0.0, max_per_img=4)


@pytest.mark.parametrize(
    "name",
    [
        # Narrowed, these differ from the other Cascade recipes only in their window.
        pytest.param(name, marks=pytest.mark.slow) if re.search("v2_b|_b_w", name) else name
        for name in list_config_names()
    ],
)
def test_takes_a_training_step_and_predicts(name):
    config = load_config(name)
    shrink_model(config.model)
    model = detectors.build_initialized_model(config)
    data = detectors.make_batch(64, 96, num_classes=3)
    predictions = detectors.assert_trains_and_predicts(model, config, data)
    has_masks = "masks" in predictions[0].pred_instances
    assert has_masks == ("segm" in config.val_evaluator.metric)


@pytest.mark.parametrize(("name", "published"), PUBLISHED_MILLIONS.items())
def test_parameter_count_is_the_published_one(name, published):
    assert round(count_parameters_in_millions(name)) == published


@pytest.mark.parametrize("name", RECIPES)
def test_docs_table_has_the_parameter_count(name):
    page = (Path(__file__).parents[2] / "docs" / "configs.md").read_text(encoding="utf-8")
    (documented,) = re.findall(rf"^\| `{name}` \|.*?\| ([\d.]+) M \|", page, re.MULTILINE)
    assert documented == f"{count_parameters_in_millions(name):.1f}"


@pytest.mark.parametrize("name", RECIPES)
def test_name_matches_the_architecture_schedule_and_weights(name):
    config, backbone = load_config(name), build_on_meta(name).backbone
    assert backbone.architecture.name == re.search(r"swin(v2)?_[tsb]", name)[0]
    assert config.train_cfg.max_epochs == (36 if "3x" in name else 12)
    assert backbone.pretrained == "imagenet"
    repository = get_imagenet_weights(backbone.architecture)
    assert timm.get_pretrained_cfg(repository.removeprefix("timm/")).hf_hub_id == repository


@pytest.mark.parametrize("name", ["mask_rcnn_swin_t.py", "mask_rcnn_swinv2_t.py"])
def test_weight_decay_excludes_the_backbones_no_weight_decay(name):
    config = load_config(name)
    config.model.backbone.update(detectors.NARROW, use_abs_pos_embed=True)
    model = detectors.build_model(config.model)
    settings = detectors.get_parameter_settings(model, config)
    undecayed = {key for key, setting in settings.items() if setting["weight_decay"] == 0}
    assert undecayed == {f"backbone.{key}" for key in model.backbone.no_weight_decay()}
