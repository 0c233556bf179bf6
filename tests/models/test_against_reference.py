import math

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests import reference
from tests.models.helpers import (
    BOTH_VERSIONS,
    assert_results_close,
    build_narrow_model,
    compute_results,
    make_images,
)


def assert_matches_reference(model, images, pretrained_windows=None):
    def run_reference(x):
        return reference.backbone(
            dict(model.named_parameters()), x, model.architecture, pretrained_windows
        )

    model, images = model.double(), images.double()
    expected = compute_results(model, images, run_reference)
    actual = compute_results(model, images)
    with torch.no_grad():
        actual |= {f"inference {index}": x for index, x in enumerate(model(images))}
    expected |= {name.replace("map", "inference"): x for name, x in expected.items()}
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        torch.testing.assert_close(actual[name], value, rtol=1e-7, atol=1e-8, msg=name)


@pytest.mark.parametrize("arch", BOTH_VERSIONS)
@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(height=st.integers(1, 44), width=st.integers(1, 44), window=st.integers(2, 8))
@example(height=1, width=1, window=8)
@example(height=33, width=47, window=4)
def test_tiny_and_odd_maps(every_path, arch, height, width, window):
    model = build_narrow_model(arch, window_size=window, depths=(2, 2), num_heads=(1, 2))
    assert_matches_reference(model, make_images(2, 3, height, width))


def test_v2_scales_offsets_by_each_stages_pretrained_window():
    model = build_narrow_model("swinv2_t", window_size=5, pretrained_window_sizes=(12, 12, 12, 6))
    assert_matches_reference(model, make_images(1, 3, 40, 36), (12, 12, 12, 6))


def test_v2_clamps_its_scale_and_its_mask_is_finite(every_path):
    """At a scale of 100 a masked token can outweigh the rest, so -inf would give other features."""
    model = build_narrow_model("swinv2_t", window_size=2, depths=(2,), num_heads=(4,))
    for block in model.stages[0].blocks:
        block.attn.w_msa.logit_scale.data.fill_(math.log(300))
    assert_matches_reference(model, make_images(2, 3, 24, 24))


@pytest.mark.parametrize("arch", BOTH_VERSIONS)
def test_a_window_of_one(arch):
    model = build_narrow_model(arch, window_size=1, depths=(2,), num_heads=(1,))
    assert_matches_reference(model, make_images(1, 3, 9, 6), (2,))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("arch", BOTH_VERSIONS)
@pytest.mark.parametrize("size", [(1, 1), (33, 47), (648, 888)])
def test_a_gpu_gives_what_the_cpu_does(arch, size):
    model, images = build_narrow_model(arch, embed_dims=32), make_images(2, 3, *size)
    expected = {name: x.clone() for name, x in compute_results(model, images).items()}
    assert_results_close(compute_results(model.cuda(), images.cuda()), expected, 1e-3)
