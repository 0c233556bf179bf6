"""Backbones whose heads are wide enough for the CPU kernels, against the float64 reference."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from swin_det import SwinClassifier
from swin_det.ops import linear
from swin_det.ops.cpu import half_precision
from swin_det.ops.cpu.policy import override_policy
from swin_det.ops.numba import runtime
from tests import reference
from tests.models.helpers import (
    BOTH_VERSIONS,
    assert_results_close,
    build_narrow_model,
    compute_results,
    make_images,
)

WIDE_HEADS = dict(embed_dims=32, depths=(2, 2), num_heads=(1, 2))
IMAGES = make_images(3, 3, 70, 45)
both_versions = pytest.mark.parametrize("arch", BOTH_VERSIONS)


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    """Use the linear kernel on any CPU. Return the names of the kernels that have run."""
    names, compile_kernel = set(), runtime._compile_kernel

    def record(kernel, argument_types):
        names.add(kernel.__name__)
        return compile_kernel(kernel, argument_types)

    monkeypatch.setattr(runtime, "_compile_kernel", record)
    monkeypatch.setattr(linear, "is_mkl_on_amd", lambda: True)
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: False)
    return names


def compute_reference(model, images):
    model = copy.deepcopy(model).double()
    weights = dict(model.named_parameters())
    return compute_results(
        model, images.double(), lambda x: reference.backbone(weights, x, model.architecture)
    )


@both_versions
@pytest.mark.parametrize("with_cp", [False, True])
def test_features_and_gradients(every_path, launched, request, arch, with_cp):
    model = build_narrow_model(arch, **WIDE_HEADS, with_cp=with_cp)
    expected = compute_reference(model, IMAGES)
    assert_results_close(compute_results(model, IMAGES), expected, 3e-4)
    with torch.inference_mode():
        maps = {f"map {index}": x for index, x in enumerate(model(IMAGES))}
    assert_results_close(maps, {name: expected[name] for name in maps})
    uses_executor = "module forward" not in request.node.name
    assert ({"attention_backward", "gelu_backward"} <= launched) == uses_executor


@both_versions
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("onednn", [True, False])
def test_bfloat16_is_as_accurate_as_without_kernels(
    force_chunking, monkeypatch, arch, autocast, onednn
):
    monkeypatch.setattr(half_precision, "onednn_supports_dtype", lambda dtype: onednn)
    model = build_narrow_model(arch, **WIDE_HEADS)
    expected = compute_reference(model, IMAGES)
    model, images = (model, IMAGES) if autocast else (model.bfloat16(), IMAGES.bfloat16())

    def compute_error():
        actual = compute_results(model, images, torch.autocast("cpu", enabled=autocast)(model))
        assert actual["map 1"].dtype == torch.bfloat16
        return sum(reference.relative_error(actual[name], expected[name]) for name in expected)

    with override_policy(enabled=False, uses_kernels=False):
        baseline = compute_error()
    assert compute_error() < 1.5 * baseline


@both_versions
def test_dropped_samples_and_frozen_parameters(force_chunking, arch):
    model = build_narrow_model(arch, **WIDE_HEADS, drop_path_rate=0.6)
    for parameter in list(model.parameters())[::3]:
        parameter.requires_grad_(False)
    results = []
    for enabled in (True, False):
        torch.manual_seed(1)
        with override_policy(enabled=enabled, uses_kernels=enabled):
            results.append(compute_results(model, IMAGES))
    assert_results_close(*results, 3e-4)


@both_versions
@torch.no_grad()
def test_a_classifier_shrinks_its_window_along_one_axis(launched, arch):
    model = reference.randomize_parameters(SwinClassifier(arch, 5, **WIDE_HEADS)).eval()
    images = make_images(2, 3, 20, 90)
    logits = model(images)
    assert "attention_forward" in launched
    assert reference.relative_error(logits, model.double()(images.double())) < 1e-5


@both_versions
def test_second_derivatives(force_chunking, arch):
    def differentiate_twice(model, images):
        images = images.clone().requires_grad_()
        (grad,) = torch.autograd.grad(model(images)[-1].sin().sum(), images, create_graph=True)
        model.zero_grad()
        grad.square().sum().backward()
        return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}

    model = build_narrow_model(arch, **WIDE_HEADS)
    actual = differentiate_twice(model, IMAGES)
    with override_policy(enabled=False):
        assert_results_close(actual, differentiate_twice(model.double(), IMAGES.double()), 2e-3)


def test_a_flop_counter_sees_every_matmul_and_changes_no_gradient():
    model = build_narrow_model(**WIDE_HEADS, with_cp=True)

    def count_flops(images):
        with FlopCounterMode(display=False) as counter:
            maps = model(images)
        counts.append(counter.get_total_flops())
        return maps

    counts, expected = [], compute_results(model, IMAGES)
    assert_results_close(compute_results(model, IMAGES, count_flops), expected)
    with override_policy(uses_kernels=False):
        count_flops(IMAGES.clone().requires_grad_())
    assert counts[0] == counts[1] > 0


@both_versions
@torch.no_grad()
def test_forward_mode_gives_the_finite_difference(arch):
    model, tangent = build_narrow_model(arch, **WIDE_HEADS), IMAGES.flip(0)
    with forward_ad.dual_level():
        actual = forward_ad.unpack_dual(model(forward_ad.make_dual(IMAGES, tangent))[1]).tangent
    before, after = (
        model.double()(IMAGES.double() + step * tangent.double())[1] for step in (-1e-6, 1e-6)
    )
    assert reference.relative_error(actual, (after - before) / 2e-6) < 1e-3


def test_a_damaged_cache_is_reported_and_changes_no_result(tmp_path):
    script = """
import torch
from swin_det.ops.numba.gelu import gelu_linear
print(gelu_linear(torch.ones(1, 16), torch.ones(16), torch.ones(1, 16), torch.ones(1)))
"""
    options = dict(
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        check=True,
    )
    first = subprocess.run([sys.executable, "-c", script], **options)
    for path in tmp_path.rglob("*.nbc"):
        os.truncate(path, 40)
    second = subprocess.run([sys.executable, "-c", script], **options)
    assert second.stdout == first.stdout
    assert "NUMBA_CACHE_DIR" in second.stderr and "NUMBA_CACHE_DIR" not in first.stderr


@pytest.mark.parametrize("problem", ["no numba", "no JIT", "no cache"])
def test_the_backbone_runs_where_numba_does_not_fully_work(problem):
    script = f"""
import sys, torch, swin_det
if {problem!r} == "no numba":
    sys.modules["numba"] = None
model = swin_det.SwinBackbone(embed_dims=4, depths=(1,), num_heads=(1,)).eval()
images = torch.randn(1, 3, 32, 32)
with torch.no_grad():
    torch.testing.assert_close(model(images)[0], model.double()(images.double())[0].float())
"""
    variables = {
        "no JIT": {"NUMBA_DISABLE_JIT": "1"},
        # This locator needs a directory in NUMBA_CACHE_DIR.
        "no cache": {
            "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
            "NUMBA_CACHE_DIR": "",
        },
    }
    environment = os.environ | variables.get(problem, {})
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert ("without its CPU kernels" in result.stderr) == (problem == "no numba")


@pytest.mark.parametrize(
    "name",
    ["attn.w_msa.relative_position_bias_table", "attn.w_msa.qkv.weight", "ffn.layers.0.0.bias"],
)
def test_a_parameter_of_another_shape_is_an_error(name):
    model = build_narrow_model(**WIDE_HEADS)
    parameter = model.stages[0].blocks[0].get_parameter(name)
    parameter.data = parameter.data[:16].clone()
    with pytest.raises(RuntimeError, match="original shape"):
        model(IMAGES)


def test_backward_under_autocast_keeps_the_dtype_of_forward():
    x, weight = torch.randn(8, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
    output = linear.linear(x, weight)
    with torch.autocast("cpu"):
        output.sum().backward()
    torch.testing.assert_close(weight.grad, x.sum(0).expand(16, -1))


def test_the_portable_backend_runs_attention_and_gelu_in_torch(launched):
    compute_results(build_narrow_model(**WIDE_HEADS, attention="portable"), IMAGES)
    assert launched == {"linear_forward"}
