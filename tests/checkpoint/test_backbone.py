"""Strict loading of pretrained weights, its log line, and the permitted adaptations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_det.checkpoint import load_pretrained
from swin_det.errors import CheckpointError
from swin_det.model_zoo import ARCHITECTURES
from swin_det.models import SwinBackbone
from tests.checkpoint.helpers import (
    assert_close,
    build_backbone,
    build_classifier,
    build_mmdet_backbone,
    build_timm_classifier,
    generate_batch,
    randomize_parameters,
    save_checkpoint,
)


@pytest.fixture(scope="module")
def timm_file(tmp_path_factory):
    return save_checkpoint(
        build_timm_classifier().state_dict(), tmp_path_factory.mktemp("timm") / "w.pth"
    )


def test_log_summarizes_load(timm_file, info_log):
    build_backbone(pretrained=timm_file)
    (line,) = info_log.messages
    assert f"from {timm_file} (timm or original layout)" in line
    assert line.endswith("Newly initialized: norm0, norm1, norm2. Not used: head.")


@given(st.data())
def test_missing_or_mismatched_key_raises_and_leaves_model_unchanged(timm_file, data):
    weights = torch.load(timm_file)
    key = data.draw(st.sampled_from(sorted(k for k in weights if not k.startswith("head."))))
    if data.draw(st.booleans()):
        del weights[key]
    else:
        weights[key] = torch.cat([weights[key], weights[key][:1]])
    model = build_backbone()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(CheckpointError, match=r"Cannot load .*broken\.pth"):
        model.load_pretrained(save_checkpoint(weights, timm_file.with_name("broken.pth")))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_unexpected_key_raises(timm_file):
    with pytest.raises(CheckpointError, match=r"not in the model: .*qkv\.bias"):
        build_backbone(pretrained=timm_file, qkv_bias=False)


def test_nan_weights_raise(timm_file, tmp_path):
    weights = torch.load(timm_file)
    weights["layers.2.blocks.1.mlp.fc1.bias"][3] = torch.nan
    with pytest.raises(CheckpointError, match=r"NaN.*stages\.2\.blocks\.1\.ffn"):
        build_backbone(pretrained=save_checkpoint(weights, tmp_path / "w.pth"))


@pytest.mark.parametrize(("reference", "actual"), [("swinv2_s", "swin_t"), ("swin_s", "swin_t")])
def test_architecture_mismatch_error_names_both(reference, actual, tmp_path):
    with torch.device("meta"):
        shapes, model = SwinBackbone(reference).state_dict(), SwinBackbone(actual)
    weights = {key: torch.zeros(()).expand(value.shape) for key, value in shapes.items()}
    with pytest.raises(CheckpointError, match=f"this file is {reference}; the model is {actual}"):
        load_pretrained(model, ARCHITECTURES[actual], save_checkpoint(weights, tmp_path / "w.pth"))


@pytest.mark.parametrize("window", [3, 7])
def test_another_window_is_resized_as_mmdet_does(window, tmp_path, info_log):
    weights = {
        f"backbone.{key}": value for key, value in build_mmdet_backbone().state_dict().items()
    }
    path = save_checkpoint(weights, tmp_path / "w.pth")
    without_indices = {key: value for key, value in weights.items() if not key.endswith("index")}
    init_cfg = dict(
        type="Pretrained",
        checkpoint=str(save_checkpoint(without_indices, tmp_path / "reference.pth")),
    )
    from mmengine import ConfigDict

    reference = build_mmdet_backbone(window_size=window, init_cfg=ConfigDict(init_cfg))
    reference.init_weights()
    actual = build_backbone(window_size=window, pretrained=path)
    assert_close(actual(generate_batch(75, 101)), reference(generate_batch(75, 101)))
    assert f"bias tables from window 4 to {window}" in info_log.text


@pytest.mark.parametrize("is_4d", [False, True], ids=["rows", "authors_detector"])
def test_absolute_position_embedding_is_resized(is_4d, tmp_path):
    from timm.layers import resample_abs_pos_embed

    weights = build_mmdet_backbone(use_abs_pos_embed=True, pretrain_img_size=32).state_dict()
    rows = weights["absolute_pos_embed"]
    if is_4d:
        weights["absolute_pos_embed"] = rows.unflatten(1, (8, 8)).permute(0, 3, 1, 2)
    path = save_checkpoint(weights, tmp_path / "w.pth")
    actual = build_backbone(pretrained=path, use_abs_pos_embed=True, pretrain_img_size=(48, 64))
    expected = resample_abs_pos_embed(rows, [12, 16], num_prefix_tokens=0, antialias=False)
    assert_close(actual.absolute_pos_embed.data, expected)
    with pytest.raises(CheckpointError, match="use_abs_pos_embed=True"):
        build_backbone(pretrained=path)


@pytest.mark.parametrize("channels", [1, 4, 5])
def test_input_channels_adapt_as_timms_do(channels, timm_file):
    reference = build_timm_classifier(in_chans=channels)
    from timm.models import load_pretrained as timm_load

    source = dict(file=str(timm_file), first_conv="patch_embed.proj", num_classes=5)
    timm_load(reference, source, num_classes=5, in_chans=channels)
    actual = build_classifier(pretrained=timm_file, in_channels=channels)
    assert_close(
        actual(generate_batch(128, channels=channels)),
        reference(generate_batch(128, channels=channels)),
    )


def test_other_class_count_initializes_only_head(timm_file, info_log):
    actual = build_classifier(pretrained=timm_file, num_classes=7)
    assert torch.equal(actual.norm3.weight, torch.load(timm_file)["norm.weight"])
    assert info_log.messages[0].endswith("Newly initialized: head.")


@pytest.mark.parametrize("version", [1, 2])
def test_extra_stage_is_initialized(version, tmp_path, info_log):
    reference = randomize_parameters(build_backbone(version))
    five_stages = dict(depths=(2, 2, 2, 2, 1), num_heads=(1, 2, 2, 4, 8), strides=(4, 2, 2, 2, 2))
    path = save_checkpoint(reference.state_dict(), tmp_path / "w.pth")
    actual = build_backbone(version, pretrained=path, out_indices=range(5), **five_stages)
    assert_close(actual(generate_batch(75, 101))[:4], reference(generate_batch(75, 101)))
    assert info_log.messages[0].endswith("Newly initialized: stages.3.downsample, stages.4, norm4.")


def test_model_with_fewer_stages_loads_first_stages(tmp_path, info_log):
    reference = randomize_parameters(build_backbone())
    three_stages = dict(
        depths=(2, 2, 2), num_heads=(1, 2, 2), strides=(4, 2, 2), out_indices=(1, 2)
    )
    actual = build_backbone(
        pretrained=save_checkpoint(reference.state_dict(), tmp_path / "w.pth"), **three_stages
    )
    assert_close(actual(generate_batch(75, 101)), reference(generate_batch(75, 101))[1:3])
    assert info_log.messages[0].endswith("Not used: stages.2.downsample, stages.3, norm0, norm3.")


def test_missing_last_stage_raises(tmp_path):
    weights = {k: v for k, v in build_backbone().state_dict().items() if "stages.3" not in k}
    with pytest.raises(CheckpointError, match=r"missing: stages\.3"):
        build_backbone(pretrained=save_checkpoint(weights, tmp_path / "w.pth"))
