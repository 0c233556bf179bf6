"""Loading for inference adapts nothing. Loading for fine-tuning matches classes by name."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_det.checkpoint import load_detector
from swin_det.errors import CheckpointError
from tests.checkpoint.narrow_detectors import NAMES, build_detector, build_narrow_config

MASK_RCNN, RETINANET = "mask_rcnn_swin_t.py", "retinanet_swin_t.py"
CASCADE = "cascade_mask_rcnn_swinv2_t_3x.py"


@cache
def get_detector(name, num_classes=3, seed=0):
    return build_detector(build_narrow_config(name, num_classes), seed)


def make_checkpoint(model, classes=NAMES):
    return dict(state_dict=model.state_dict(), meta=dict(dataset_meta=dict(classes=classes)))


@torch.no_grad()
def compute_outputs_by_class(model, classes):
    """Return each class's logits, box deltas and mask logits on fixed features, by name."""
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(2, 16, 7, 7, generator=generator)
    if not hasattr(model, "roi_head"):
        logits = model.bbox_head.forward_single(features)[0].unflatten(1, (9, -1))
        return {name: [logits[:, :, label]] for label, name in enumerate(classes)}
    logits, deltas = model.roi_head.bbox_head(features)
    masks = model.roi_head.mask_head(features)
    outputs = [logits, deltas.unflatten(1, (-1, 4)), masks]
    by_name = {name: [output[:, label] for output in outputs] for label, name in enumerate(classes)}
    return by_name | {"background": [logits[:, -1]]}


@pytest.mark.parametrize("name", [MASK_RCNN, RETINANET])
@given(st.lists(st.sampled_from([*NAMES, "kiwi"]), min_size=1, unique=True))
def test_classes_keep_their_outputs_in_any_permutation_subset_or_superset(name, classes):
    source, target = get_detector(name), copy.deepcopy(get_detector(name, len(classes), seed=1))
    load_detector(target, make_checkpoint(source), finetune=True, classes=classes)
    expected = compute_outputs_by_class(source, NAMES)
    actual = compute_outputs_by_class(target, classes)
    if classes == ["kiwi"]:
        del expected[next(reversed(expected))]  # With no shared class, the whole layer is new.
    for key in actual.keys() & expected.keys():
        torch.testing.assert_close(actual[key], expected[key], rtol=1e-4, atol=1e-4)


def test_new_class_keeps_its_initial_row_and_is_logged(info_log):
    target = copy.deepcopy(get_detector(CASCADE, seed=1))
    initial = [head.fc_cls.weight.clone() for head in target.roi_head.bbox_head]
    source, classes = get_detector(CASCADE), ["fig", "kiwi", "date"]
    load_detector(target, make_checkpoint(source), finetune=True, classes=classes)
    for stage, head in enumerate(target.roi_head.bbox_head):
        trained = source.roi_head.bbox_head[stage].fc_cls.weight
        expected = torch.stack([trained[1], initial[stage][1], trained[0], trained[3]])
        assert torch.equal(head.fc_cls.weight, expected)
    assert "2 classes matched by name (new: 'kiwi')" in info_log.text


def test_source_head_with_unnamed_outputs():
    source, target = get_detector(MASK_RCNN, 5), copy.deepcopy(get_detector(MASK_RCNN, 2, seed=1))
    load_detector(target, make_checkpoint(source), finetune=True, classes=["fig", "date"])
    trained = source.roi_head.bbox_head.fc_cls.bias
    assert torch.equal(target.roi_head.bbox_head.fc_cls.bias, trained[[1, 0, 5]])


def test_inference_reorders_classes_and_refuses_unknown_ones():
    source, target = get_detector(MASK_RCNN), copy.deepcopy(get_detector(MASK_RCNN, seed=1))
    checkpoint = make_checkpoint(source)
    load_detector(target, checkpoint, finetune=False, classes=NAMES[::-1])
    trained = source.roi_head.bbox_head.fc_cls.bias
    assert torch.equal(target.roi_head.bbox_head.fc_cls.bias, trained[[2, 1, 0, 3]])
    with pytest.raises(CheckpointError, match="not trained for the classes 'kiwi'"):
        load_detector(target, checkpoint, finetune=False, classes=["date", "fig", "kiwi"])


@pytest.mark.parametrize(
    ("overrides", "expected_layers"),
    [
        (
            {"model.rpn_head.anchor_generator.ratios": [0.25, 0.5, 1, 2, 4]},
            {"rpn_head.rpn_cls", "rpn_head.rpn_reg"},
        ),
        ({"model.roi_head.bbox_head.reg_class_agnostic": True}, {"roi_head.bbox_head.fc_reg"}),
        ({"model.roi_head.mask_head.num_convs": 5}, {"roi_head.mask_head.convs.4.conv"}),
        ({"model.neck.add_extra_convs": "on_output"}, {"neck.fpn_convs.4.conv"}),
    ],
)
def test_changed_head_layers_are_initialized_only_when_finetuning(
    overrides, expected_layers, info_log
):
    config = build_narrow_config(MASK_RCNN)
    config.merge_from_dict(overrides)
    target, checkpoint = build_detector(config, seed=1), make_checkpoint(get_detector(MASK_RCNN))
    initial = copy.deepcopy(target.state_dict())
    with pytest.raises(CheckpointError, match="do not match the model"):
        load_detector(target, checkpoint, finetune=False)
    load_detector(target, checkpoint, finetune=True)
    for key, value in target.state_dict().items():
        is_new = key.rpartition(".")[0] in expected_layers
        assert torch.equal(value, (initial if is_new else checkpoint["state_dict"])[key])
    assert all(layer in info_log.messages[-1] for layer in expected_layers)


def test_backbone_stays_strict_when_finetuning():
    checkpoint = make_checkpoint(get_detector(MASK_RCNN))
    del checkpoint["state_dict"]["backbone.stages.1.blocks.0.norm1.bias"]
    with pytest.raises(CheckpointError, match=r"missing: backbone\.stages\.1"):
        load_detector(get_detector(MASK_RCNN, seed=1), checkpoint, finetune=True)


@pytest.mark.parametrize("name", [MASK_RCNN, CASCADE])
def test_window_size_changes_only_when_finetuning(name):
    config = build_narrow_config(name)
    config.model.backbone.window_size = 5
    target, checkpoint = build_detector(config), make_checkpoint(get_detector(name))
    checkpoint["meta"]["config"] = build_narrow_config(name).to_dict()
    with pytest.raises(CheckpointError, match=r"window_size=[78], and the model has window_size=5"):
        load_detector(target, checkpoint, finetune=False)
    load_detector(target, checkpoint, finetune=True)


def test_non_finite_head_weights_are_refused():
    checkpoint = copy.deepcopy(make_checkpoint(get_detector(MASK_RCNN)))
    checkpoint["state_dict"]["rpn_head.rpn_cls.bias"][0] = torch.nan
    with pytest.raises(CheckpointError, match=r"NaN.*rpn_head\.rpn_cls\.bias"):
        load_detector(get_detector(MASK_RCNN, seed=1), checkpoint, finetune=False)
