"""Checks of the fused norm, residual and GELU kernels. Each takes the device first."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from swin_det.ops import attention, fused
from tests.ops.triton.accesses import check_memory_accesses
from tests.ops.triton.checks import TOLERANCES
from tests.reference import relative_error

NORM_VARIANTS = [
    (fused.check_layer_norm, ()),
    (fused.check_add_branch, ()),
    (fused.check_add_norm_linear, (False,)),
    (fused.check_add_norm_linear, (True,)),
    (fused.check_merge_norm_linear, (False,)),
    (fused.check_merge_norm_linear, (True,)),
    (fused.check_norm_add, (False,)),
    (fused.check_norm_add, (True,)),
]


def passes_first_use_check(device, check, dtype, *variant):
    """Run a check of `verify_kernel` with tighter tolerances, and check its memory accesses."""
    with check_memory_accesses() if device == "cpu" else nullcontext():
        pairs = list(check(torch.device(device), dtype, *variant))
    assert len(pairs) >= 2
    for index, (actual, expected) in enumerate(pairs):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), index
        assert expected.any() and relative_error(actual, expected) < TOLERANCES[dtype], index


def attention_passes_first_use_check(device, dtype, window, is_cosine):
    passes_first_use_check(device, attention.check_window_attention, dtype, window, is_cosine)


def gelu_matches_erf(device):
    x = torch.linspace(-12, 12, 4096, device=device).view(1, 1, -1, 1).requires_grad_()
    one = torch.ones(1, 1, device=device)
    actual = fused.bias_gelu_linear(x, torch.zeros(1, device=device), one)
    expected = F.gelu(x.double())
    assert actual.grad_fn.name() == "_BiasGeluLinearBackward"
    torch.testing.assert_close(actual.double(), expected, atol=1e-6, rtol=1e-6)
    grads = [torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)]
    torch.testing.assert_close(*grads, atol=1e-6, rtol=1e-6)


def layer_norm_matches_torch(device, shape, eps):
    """The input is strided, and its mean is far from zero."""
    torch.manual_seed(0)
    norm = fused.LayerNorm(shape[-1], eps, "triton").to(device)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    x = (torch.randn(*shape, 2, device=device)[..., 0] + 5).requires_grad_()
    actual, leaves = norm(x), (x, norm.weight, norm.bias)
    assert actual.grad_fn.name() == "_LayerNormBackward"
    expected = F.layer_norm(x.double(), shape[-1:], norm.weight.double(), norm.bias.double(), eps)
    grad_output = torch.randn_like(actual)
    results = [(y, *torch.autograd.grad(y, leaves, grad_output.to(y))) for y in (actual, expected)]
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*results, strict=True))


def rounds_only_what_a_matmul_reads(device):
    x, norm = torch.randn(5, 24, device=device), fused.LayerNorm(24, 1e-5, "triton").to(device)
    with torch.autocast(device, torch.float16):
        exact = norm(x)
        norm.feeds_matmul = True
        rounded = norm(x)
    assert (exact.dtype, rounded.dtype) == (torch.float32, torch.float16)
    torch.testing.assert_close(rounded, exact.half())


def falls_back_to_torch(device):
    x, norm = torch.randn(4, 5, 24, device=device), fused.LayerNorm(24, 1e-5, "triton").to(device)
    assert norm(x[:0]).shape == (0, 5, 24)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        norm(x[..., :16])
    torch.testing.assert_close(torch.vmap(norm)(x), norm(x))
    assert torch.autograd.gradgradcheck(norm.double(), x[0].double().requires_grad_())


def refuses_a_second_derivative(device):
    x = torch.randn(5, 24, device=device, requires_grad=True)
    output = fused.LayerNorm(24, 1e-5, "triton").to(device)(x)
    with pytest.raises(RuntimeError, match='attention="portable"'):
        torch.autograd.grad(output.sum(), x, create_graph=True)
