import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from swin_det import SwinBackbone
from tests.models.helpers import (
    BOTH_VERSIONS,
    NARROW,
    assert_results_close,
    build_narrow_model,
    compute_results,
    make_images,
    measure_saved_bytes,
)


def sum_saved_bytes(model, images):
    """Unlike `measure_saved_bytes`, this leaves the CPU kernels enabled."""
    sizes = {}

    def pack(x):
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        _ = model(images)
    for excluded in (*model.parameters(), images):
        sizes.pop(excluded.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


@pytest.mark.parametrize("size", [(224, 224), (448, 672)])
def test_saves_under_60_percent_of_what_torchvision_does(size):
    from torchvision.models import swin_t

    images, peer = make_images(1, 3, *size), swin_t().eval().features
    ratio = sum_saved_bytes(SwinBackbone(drop_path_rate=0), images) / sum_saved_bytes(peer, images)
    assert 0.4 < ratio < 0.6


def test_with_cp_saves_under_15_percent_of_what_torchvision_does():
    from torchvision.models import swin_t

    images, peer = make_images(1, 3, 672, 896), swin_t().eval().features
    model = SwinBackbone(drop_path_rate=0, with_cp=True)
    peer_bytes = measure_saved_bytes(peer, images, lambda x: [peer(x)])
    assert 0.05 < measure_saved_bytes(model, images, model) / peer_bytes < 0.15


def test_frozen_stages_keep_nothing_and_stay_frozen_in_train_mode():
    model = build_narrow_model(frozen_stages=2, drop_path_rate=0.5).eval().train()
    maps = model(make_images(1, 3, 40, 40))
    assert [x.requires_grad for x in maps] == [False, False, True, True]
    assert [stage.training for stage in model.stages] == [False, False, True, True]


def test_dropped_samples_cost_no_matrix_multiplications():
    def count_flops(rate):
        model = build_narrow_model()
        for block in (block for stage in model.stages for block in stage.blocks):
            block.drop_path.drop_prob = rate
        torch.manual_seed(0)
        with FlopCounterMode(display=False) as counter:
            model(make_images(8, 3, 56, 56))
        return counter.get_total_flops()

    assert count_flops(0.8) < 0.5 * count_flops(0)


@pytest.mark.parametrize("arch", BOTH_VERSIONS)
@pytest.mark.parametrize("with_cp", [False, True])
def test_recomputation_repeats_the_dropout_that_forward_drew(force_chunking, arch, with_cp):
    options = dict(drop_rate=0.3, attn_drop_rate=0.3, drop_path_rate=0.3, with_cp=with_cp)
    model = build_narrow_model(arch, depths=(2, 2), num_heads=(1, 2), **options).double()

    def forward(images):
        torch.manual_seed(0)
        return model(images)

    images = make_images(2, 3, 40, 44).double().requires_grad_()
    assert torch.autograd.gradcheck(forward, images, fast_mode=True)
    assert not torch.allclose(forward(images)[0], model.eval()(images)[0])


@pytest.mark.parametrize("arch", BOTH_VERSIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_follows_float32_on_padded_maps(every_path, arch, dtype, autocast):
    model, images = (
        build_narrow_model(arch, embed_dims=16, depths=(2, 2)),
        make_images(2, 3, 45, 38),
    )
    expected = {name: x.clone() for name, x in compute_results(model, images).items()}

    def forward(x):
        with torch.autocast("cpu", dtype, enabled=autocast):
            return model(x)

    if not autocast:
        model, images = model.to(dtype), images.to(dtype)
    actual = compute_results(model, images, forward)
    assert all(x.isfinite().all() for x in actual.values())
    flat = [{"all": torch.cat([x.flatten() for x in r.values()])} for r in (actual, expected)]
    assert_results_close(*flat, tolerance=50 * torch.finfo(dtype).eps)


def test_v2_has_bounded_gradients_where_a_real_key_is_zero():
    model = SwinBackbone("swinv2_t", **NARROW, drop_path_rate=0, patch_norm=False)
    torch.nn.init.zeros_(model.patch_embed.projection.bias)
    torch.nn.init.ones_(model.stages[0].blocks[0].norm1.weight)
    images = make_images(1, 3, 32, 32)
    images[..., 16:] = 0
    assert compute_results(model, images)["images"].abs().max() < 1e6


def test_gradients_accumulate(force_chunking):
    model, images = build_narrow_model(), make_images(2, 3, 50, 60)

    def compute_gradients(batches):
        model.zero_grad()
        for batch in batches:
            sum(x.sin().sum() for x in model(batch)).backward()
        return {name: p.grad for name, p in model.named_parameters()}

    assert_results_close(compute_gradients(images.split(1)), compute_gradients([images]))


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("arch", BOTH_VERSIONS)
@pytest.mark.parametrize(
    "options", [{}, dict(with_cp=True, frozen_stages=1), dict(out_indices=(0, 1))], ids=str
)
def test_ddp_gets_every_gradient_it_waits_for(process_group, force_chunking, arch, options):
    model = build_narrow_model(arch, drop_path_rate=0.95, **options)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(0)
    for _ in range(3):
        model.zero_grad()
        sum(x.sin().sum() for x in parallel(make_images(1, 3, 40, 40))).backward()
        assert all((p.grad is not None) == p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("arch", BOTH_VERSIONS)
def test_second_derivatives_on_padded_maps(force_chunking, arch):
    model = build_narrow_model(arch, depths=(2, 2), num_heads=(1, 2)).double()
    images = make_images(1, 3, 52, 44).double().requires_grad_()
    assert torch.autograd.gradgradcheck(model, images, fast_mode=True)


@pytest.mark.parametrize("arch", BOTH_VERSIONS)
def test_norms_without_epsilon_give_the_gradients_of_a_tiny_one(every_path, arch):
    images = make_images(1, 3, 52, 44).double()
    exact, near = (
        compute_results(
            build_narrow_model(arch, norm_cfg=dict(type="LN", eps=eps)).double(), images
        )
        for eps in (0, 1e-14)
    )
    torch.testing.assert_close(exact, near, rtol=1e-5, atol=1e-5)


def test_bfloat16_norm_gradients_are_summed_in_float32():
    norm, x = build_narrow_model().norm0, make_images(20_000, 8, dtype=torch.bfloat16)
    norm(x).float().sum().backward()
    assert torch.equal(norm.bias.grad, torch.full((8,), 20_000.0))
