import math
import subprocess
import sys

import pytest
import torch

from swin_det import SwinBackbone, SwinClassifier
from swin_det.errors import ConfigError
from tests.models.helpers import NARROW, build_narrow_model, make_images


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(arch="swinv2t"), "Did you mean 'swinv2_t'"),
        (dict(window_sze=7), "Did you mean 'window_size'"),
        (dict(norm_cfg=dict(type="BN")), "norm_cfg=.*BN"),
        (dict(norm_cfg="LN"), "norm_cfg='LN'"),
        (dict(strides=4), "strides=4"),
        (dict(init_cfg="x.pth"), "use pretrained="),
        (dict(act_cfg=dict(type="ReLU")), "act_cfg=.*ReLU"),
        (dict(strides=(4, 2, 2, 1)), r"strides=\(4, 2, 2, 1\)"),
        (dict(out_indices=(4,)), "stages from 0 to 3"),
        (dict(out_indices=()), "out_indices"),
        (dict(frozen_stages=5), "frozen_stages"),
        (dict(window_size=(7, 7)), "window_size"),
        (dict(window_size=10_000), "from 1 to 64"),
        (dict(embed_dims=100), "multiple of num_heads"),
        (dict(depths=(2, 2, 2, 2, 2)), "every stage"),
        (dict(drop_path_rate=1.5), "drop_path_rate"),
        (dict(mlp_ratio=0), "mlp_ratio"),
        (dict(attention="trition"), "Did you mean 'triton'"),
        (dict(pretrained_window_sizes=(8, 8, 8, 8)), "V2 only"),
        (dict(arch="swinv2_t", pretrained_window_sizes=(8,)), "4 windows"),
        (dict(arch="swinv2_t", qk_scale=0.1), "V1 only"),
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ConfigError, match=message):
        SwinBackbone(**options)


@pytest.mark.parametrize(
    "images",
    [
        torch.zeros(3, 8, 8),
        torch.zeros(1, 8, 8, 3),
        torch.zeros(1, 3, 0, 8),
        torch.zeros(1, 3, 8, 8).byte(),
    ],
)
def test_bad_images_are_refused(images):
    with pytest.raises(ConfigError, match="Expected"):
        build_narrow_model()(images)


def test_channels_and_strides_describe_the_outputs():
    model = build_narrow_model(out_indices=(1, 3))
    assert (model.channels, model.strides) == ((16, 64), (8, 32))
    shapes = [x.shape[1:] for x in model(torch.zeros(1, 3, 648, 888))]
    assert shapes == [(16, 81, 111), (64, 21, 28)]


@pytest.mark.parametrize("arch", [f"swin{v}_{size}" for v in ("", "v2") for size in "tsbl"])
def test_sizes_have_as_many_parameters_as_timms(arch):
    import timm

    size = dict(t="tiny", s="small", b="base", l="large")[arch[-1]]
    v2 = f"swinv2_{size}_" + ("window12_192" if size == "large" else "window8_256")
    with torch.device("meta"):
        peer = timm.create_model(
            v2 if "v2" in arch else f"swin_{size}_patch4_window7_224", num_classes=1000
        )
        model = SwinClassifier(arch)
    assert sum(p.numel() for p in model.parameters()) == sum(p.numel() for p in peer.parameters())


def test_starting_values_are_the_papers():
    torch.manual_seed(0)
    v1 = SwinBackbone(depths=(1, 1, 1, 1)).stages[3].blocks[0]
    for weight in (v1.attn.w_msa.qkv.weight, v1.attn.w_msa.relative_position_bias_table):
        assert weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert not v1.attn.w_msa.qkv.bias.any()
    v2 = SwinBackbone("swinv2_t", **NARROW).stages[0].blocks[0]
    assert not v2.norm1.weight.any() and not v2.norm2.weight.any()
    assert v2.attn.w_msa.logit_scale.item() == pytest.approx(math.log(10))


def test_the_absolute_position_embedding_is_resized_to_the_map():
    model = build_narrow_model(use_abs_pos_embed=True, pretrain_img_size=32, depths=(1,))
    outputs = []
    model.drop_after_pos.register_forward_hook(lambda *call: outputs.append(call[-1]))
    images = make_images(1, 3, 50, 20)
    model(images)
    grid = model.absolute_pos_embed.view(8, 8, -1).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(grid, (13, 5), mode="bicubic").permute(0, 2, 3, 1)
    torch.testing.assert_close(outputs[0] - model.patch_embed(images), expected)


def test_the_backbone_runs_without_openmmlab():
    program = """
import sys
sys.modules.update(mmdet=None, mmengine=None, mmcv=None)
import swin_det, torch
print(len(swin_det.SwinBackbone(depths=(1, 1)).eval()(torch.zeros(1, 3, 8, 8))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2\n"


def test_init_cfg_loads_weights_in_plain_pytorch(tmp_path):
    shape, path = dict(embed_dims=8, depths=(2,), num_heads=(1,)), tmp_path / "weights.pth"
    saved = SwinBackbone(**shape).state_dict()
    torch.save(saved, path)
    init_cfg = dict(type="Pretrained", checkpoint=str(path))
    loaded = SwinBackbone(pretrained="imagenet", init_cfg=init_cfg, **shape)
    torch.testing.assert_close(loaded.state_dict(), saved)


def test_an_array_is_refused_by_name():
    with pytest.raises(ConfigError, match="ndarray"):
        SwinBackbone(embed_dims=8, depths=(2,), num_heads=(1,))(torch.zeros(1, 3, 8, 8).numpy())


def test_loading_warns_of_a_head_that_is_randomly_initialized_and_names_v2s_window(
    tmp_path, caplog
):
    shape, path = dict(embed_dims=8, depths=(2,), num_heads=(1,)), tmp_path / "weights.pth"
    torch.save(SwinBackbone("swinv2_t", window_size=16, **shape).state_dict(), path)
    SwinClassifier("swinv2_t", pretrained=path, **shape)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "from window 16 to 8" in record.message and "Newly initialized: head" in record.message
