"""The fused norm, residual and GELU kernels against torch: outputs and every gradient."""

import pytest
import torch

from swin_det.ops import fused
from tests.ops.triton import fused_checks
from tests.ops.triton.checks import NEEDS_GPU
from tests.ops.triton.fused_checks import NORM_VARIANTS

FLOAT32, FLOAT16, BFLOAT16 = torch.float32, torch.float16, torch.bfloat16

norm_variants = pytest.mark.parametrize(("check", "flags"), NORM_VARIANTS)


@norm_variants
@pytest.mark.parametrize(
    ("x_dtype", "dtype", "channels"), [(FLOAT32, FLOAT32, 21), (FLOAT32, FLOAT16, 96)], ids=str
)
def test_norm_kernels_match_reference(run, check, flags, x_dtype, dtype, channels):
    run(fused_checks.passes_first_use_check, check, dtype, x_dtype, dtype, channels, *flags)


@norm_variants
@pytest.mark.parametrize("channels", [pytest.param(n, marks=NEEDS_GPU) for n in (192, 1536)])
def test_bfloat16_norm_kernels_match_reference(check, flags, channels):
    fused_checks.passes_first_use_check("cuda", check, *[BFLOAT16] * 3, channels, *flags)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
def test_gelu_kernels_match_reference(run, dtype):
    run(fused_checks.passes_first_use_check, fused.check_bias_gelu_linear, dtype)


@pytest.mark.parametrize(("window", "is_cosine"), [(1, False), (4, True)])
def test_attention_passes_its_first_use_check(run, window, is_cosine):
    run(fused_checks.attention_passes_first_use_check, FLOAT16, window, is_cosine)


@pytest.mark.parametrize(("shape", "eps"), [((3, 1, 2, 3072), 1e-5), ((3, 96), 0)], ids=str)
def test_layer_norm_matches_torch(run, shape, eps):
    run(fused_checks.layer_norm_matches_torch, shape, eps)


@pytest.mark.parametrize(
    "check",
    [
        fused_checks.gelu_matches_erf,
        fused_checks.rounds_only_what_a_matmul_reads,
        fused_checks.falls_back_to_torch,
        fused_checks.refuses_a_second_derivative,
    ],
)
def test_edge_cases(run, check):
    run(check)
