"""The executors compute what the modules' own `forward` does, and defer to it when they must."""

import collections
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swin_det import SwinBackbone
from swin_det.ops import windows
from swin_det.ops.backend import force_backend
from swin_det.ops.cpu.policy import override_policy
from tests.models.helpers import (
    BOTH_VERSIONS,
    assert_results_close,
    build_narrow_model,
    compute_results,
    make_images,
    measure_saved_bytes,
)

both_versions = pytest.mark.parametrize("arch", BOTH_VERSIONS)
TWO_STAGES = dict(depths=(2, 2), num_heads=(1, 2))
IMAGES = make_images(2, 3, 50, 61)


@both_versions
def test_a_hook_on_any_layer_fires_once_on_the_whole_map(force_chunking, arch):
    model = build_narrow_model(arch, **TWO_STAGES).eval()
    expected, shapes = model(IMAGES), []
    for name, module in model.named_modules():
        if (
            not name
            or isinstance(module, nn.ModuleList)
            or "cpb_mlp" in name
            or "attn_drop" in name
        ):
            continue
        shapes.clear()
        with module.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape)):
            assert_close(model(IMAGES), expected, atol=1e-4, rtol=0)
        size = (7, 8) if name.startswith(("stages.1", "norm1", "stages.0.down")) else (13, 16)
        assert len(shapes) == (2 if name.endswith("drop_path") else 1), name
        assert (shapes[0][2:] if "projection" in name else shapes[0][1:3]) == size, name


def test_a_hook_can_replace_an_output_and_observe_a_gradient(force_chunking):
    model, gradients = build_narrow_model(depths=(1,)), []
    block = model.stages[0].blocks[0]
    block.attn.register_forward_hook(lambda _, inputs, output: torch.zeros_like(output))
    block.ffn.register_full_backward_hook(lambda _, inputs, grads: gradients.append(grads[0].shape))
    (actual,), x = model(IMAGES), model.patch_embed(IMAGES)
    assert_close(actual, model.norm0(x + block.ffn(block.norm2(x))).permute(0, 3, 1, 2))
    actual.sum().backward()
    assert gradients == [(2, 13, 16, 8)]


def replace_ffn(block):
    block.ffn = nn.Sequential(block.ffn, nn.Tanh())


def replace_forward(block):
    block.attn.forward = torch.sin


def approximate_gelu(block):
    block.ffn.layers[0][1] = nn.GELU("tanh")


def parametrize_weight(block):
    nn.utils.parametrize.register_parametrization(block.attn.w_msa.qkv, "weight", nn.Tanh())


@pytest.mark.parametrize(
    "modify", [replace_ffn, replace_forward, approximate_gelu, parametrize_weight]
)
@torch.no_grad()
def test_modified_layers_take_effect(force_chunking, modify):
    model = build_narrow_model(**TWO_STAGES).double()
    original = model(IMAGES.double())
    modify(model.stages[0].blocks[1])
    with override_policy(enabled=False):
        expected = model(IMAGES.double())
    assert not torch.allclose(expected[0], original[0], atol=1e-6)
    assert_close(model(IMAGES.double()), expected)


@both_versions
def test_function_transforms_run_the_modules(arch):
    model = build_narrow_model(arch, **TWO_STAGES).eval()
    actual = torch.func.grad(lambda images: model(images)[-1].sin().sum())(IMAGES)
    images = IMAGES.clone().requires_grad_()
    model(images)[-1].sin().sum().backward()
    assert_results_close({"images": actual}, {"images": images.grad})


@both_versions
def test_graph_capture_needs_no_cache_and_no_generator_state(arch):
    model = build_narrow_model(arch, **TWO_STAGES, with_cp=True, drop_path_rate=0.5)
    with override_policy(enabled=False):
        torch.manual_seed(0)
        expected = compute_results(model, IMAGES)
        torch.manual_seed(0)
        with (
            mock.patch.object(torch.cuda, "is_initialized", return_value=True),
            mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True),
            mock.patch.object(torch, "get_rng_state", side_effect=AssertionError),
        ):
            windows.clear_caches()
            actual = compute_results(model, IMAGES)
    assert_results_close(actual, expected)
    assert not any(cache.cache_info().currsize for cache in windows.CACHES)


class OperatorCounter(TorchDispatchMode):
    """Counts operators other than views and allocations, and rejects CPU tensors."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **(kwargs or {}))
        assert all(x.is_meta for x in tree_leaves((args, output)) if torch.is_tensor(x)), op
        if not (op.is_view or "empty" in op.name() or "view" in op.name()):
            self.counts[op.name()] += 1
        return output


@pytest.mark.parametrize(
    ("arch", "options", "max_operators"),
    [("swin_t", {}, 440), ("swin_t", {"with_cp": True}, 600), ("swinv2_t", {}, 820)],
)
def test_the_gpu_path_has_no_host_read_and_few_operators(arch, options, max_operators):
    pytest.importorskip("triton")
    with torch.device("meta"):
        model, images = (
            SwinBackbone(arch, drop_path_rate=0.2, **options),
            torch.empty(2, 3, 810, 1333),
        )
    with force_backend("triton"), OperatorCounter() as counter:
        features = model(images)
        torch.autograd.backward(features, [torch.empty_like(x) for x in features])
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert counter.counts["swin_det::launch_kernel"] > 100
    assert counter.counts.total() <= max_operators, counter.counts


def test_the_gpu_path_saves_about_half_of_what_mmdet_does():
    pytest.importorskip("triton")
    from mmdet.models import SwinTransformer

    model, peer = (build(drop_path_rate=0).to("meta") for build in (SwinBackbone, SwinTransformer))
    images = torch.empty(2, 3, 800, 1344, device="meta")
    with force_backend("triton"):
        ratio = measure_saved_bytes(model, images, model) / measure_saved_bytes(peer, images, peer)
    assert 0.3 < ratio < 0.6
