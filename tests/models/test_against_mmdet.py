import random

import pytest
import torch
from mmdet.models import SwinTransformer

from swin_det import SwinBackbone
from tests.models.helpers import NARROW, assert_results_close, compute_results, make_images
from tests.reference import randomize_parameters


def build_pair(**options):
    options = {"drop_path_rate": 0, **options}
    peer = randomize_parameters(SwinTransformer(**options))
    peer.train()
    model = SwinBackbone(**options)
    model.load_state_dict(peer.state_dict())
    return model, peer


def test_swin_t_matches_at_every_size_in_any_order():
    model, peer = build_pair()
    for size in [(224, 224), (1, 1), (648, 888), (33, 47), (224, 224)]:
        images = make_images(1, 3, *size)
        expected = compute_results(peer, images)
        assert_results_close(compute_results(model, images), expected)
        with torch.inference_mode():
            maps = {f"map {index}": x for index, x in enumerate(model(images))}
        assert_results_close(maps, {name: expected[name] for name in maps})


def test_random_sizes_match(every_path):
    model, peer = build_pair(**NARROW)
    sizes = random.Random(0)
    for _ in range(5):
        images = make_images(sizes.randint(1, 3), 3, sizes.randint(1, 150), sizes.randint(1, 150))
        assert_results_close(compute_results(model, images), compute_results(peer, images))


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("with_cp", [False, True])
def test_a_seed_drops_the_same_samples(every_path, batch, with_cp):
    model, peer = build_pair(**NARROW, drop_path_rate=0.7, with_cp=with_cp)
    images = make_images(batch, 3, 45, 70)
    torch.manual_seed(1)
    expected, next_draw = compute_results(peer, images), torch.rand(1)
    torch.manual_seed(1)
    assert_results_close(compute_results(model, images), expected)
    assert torch.rand(1) == next_draw


@pytest.mark.parametrize(
    "options",
    [
        dict(window_size=4),
        dict(window_size=12),
        dict(qkv_bias=False, qk_scale=0.2),
        dict(patch_norm=False),
        dict(patch_size=2, strides=(2, 2, 2, 2)),
        dict(in_channels=5, mlp_ratio=2),
        dict(use_abs_pos_embed=True, pretrain_img_size=(64, 96)),
        dict(out_indices=(1, 2)),
        dict(norm_cfg=dict(type="LN", eps=1e-2), act_cfg=dict(type="GELU")),
        dict(frozen_stages=0, use_abs_pos_embed=True, pretrain_img_size=(64, 96)),
        dict(frozen_stages=2, drop_path_rate=0.5),
    ],
    ids=str,
)
def test_options_mean_the_same(options):
    model, peer = build_pair(**NARROW, **options)
    images = make_images(2, options.get("in_channels", 3), 64, 96)
    torch.manual_seed(0)
    expected = compute_results(peer, images)
    torch.manual_seed(0)
    assert_results_close(compute_results(model, images), expected)


def test_mmdet_loads_our_state_strictly_and_keeps_its_own_index():
    peer = SwinTransformer(**NARROW)
    index = peer.stages[0].blocks[0].attn.w_msa.relative_position_index
    before = index.clone()
    peer.load_state_dict(SwinBackbone(**NARROW).state_dict())
    assert torch.equal(index, before)


def test_cpu_autocast_gives_the_same_dtypes(every_path):
    def list_dtypes(model):
        dtypes = []
        for index in range(4):
            norm = model.get_submodule(f"norm{index}")
            norm.register_forward_pre_hook(lambda _, inputs: dtypes.append(inputs[0].dtype))
        with torch.autocast("cpu", torch.bfloat16):
            return [x.dtype for x in model(make_images(2, 3, 45, 70))] + dtypes

    model, peer = build_pair(**NARROW, drop_path_rate=0.3)
    assert list_dtypes(model) == list_dtypes(peer) == [torch.bfloat16] * 8
