"""Each CPU kernel against float64 torch, and its launcher."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from swin_det.ops.numba import runtime
from swin_det.ops.numba.attention import attend_chunk
from swin_det.ops.numba.gelu import gelu_linear
from swin_det.ops.numba.linear import compute_linear
from swin_det.ops.portable_attention import AttentionParams
from swin_det.ops.windows import WindowGrid, get_window_chunks
from tests import reference

vectors = st.integers(1, 20).map(lambda count: 16 * count)


@pytest.fixture(scope="module", autouse=True, params=[1, 3], ids=["1 thread", "3 threads"])
def thread_count(request):
    previous = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(previous)


@pytest.fixture(scope="module", autouse=True)
def poison_memory():
    """Fill new memory with NaN, so that a result which depends on it fails."""
    get_scratch = runtime._get_scratch
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "_get_scratch", lambda n: get_scratch(n).data.fill_(math.nan))
        torch.use_deterministic_algorithms(True)
        yield
        torch.use_deterministic_algorithms(False)


@given(st.integers(6, 500), vectors, vectors, st.booleans(), st.booleans())
@example(2300, 4096, 48, False, True)
@example(231, 16, 4096, True, False)
def test_linear(rows, depth, columns, is_transposed, has_bias):
    torch.manual_seed(0)
    x, bias = torch.randn(rows, depth), torch.randn(columns) * has_bias
    weight = torch.randn(depth, columns).T if is_transposed else torch.randn(columns, depth)
    actual = compute_linear(x, weight, bias if has_bias else None)
    expected = F.linear(x.double(), weight.double(), bias.double())
    assert_close(actual, expected, atol=2e-5 * depth**0.5, rtol=0, check_dtype=False)


def apply_gelu(x):
    """Return GELU and its derivative, through a linear layer that is the identity."""
    x, zeros = x.view(-1, 16).clone().requires_grad_(), torch.zeros(16, dtype=x.dtype)
    y = gelu_linear(x, zeros, torch.eye(16, dtype=x.dtype), zeros)
    return y.flatten(), torch.autograd.grad(y.sum(), x)[0].flatten()


def test_gelu_is_as_accurate_as_torchs():
    x = torch.cat(
        [
            torch.linspace(-9, 9, 160_000),
            torch.logspace(-30, 30, 800),
            -torch.logspace(-30, 30, 800),
        ]
    )
    exact = x.double().requires_grad_()
    expected = F.gelu(exact), torch.autograd.grad(F.gelu(exact).sum(), exact)[0]
    assert_close(apply_gelu(x), expected, atol=1e-6, rtol=2e-7, check_dtype=False)


def test_gelu_rounds_every_bfloat16_value_as_torch_does():
    x = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16)
    x = x[(x.abs() > 1e-3) & (x.abs() < 1e30) & ((x > -2) | (x < -7))]
    x = x[: len(x) // 16 * 16]
    actual, expected = apply_gelu(x)[0], F.gelu(x.double()).bfloat16()
    assert_close(actual, expected, atol=1e-9, rtol=2**-7)
    assert (actual != expected).logical_and(x > -2).float().mean() < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_diverged_value_stays_visible(dtype, value):
    assert not apply_gelu(torch.full((16,), value, dtype=dtype))[0].isfinite().any()
    qkv, params, grid = draw_attention_inputs(4, 4, 4, 1, is_cosine=False, is_shifted=False)
    qkv = qkv.detach().to(dtype)
    qkv[0, 0, 0, 32] = value  # A key.
    assert attend_map(qkv, params, grid).isnan().any()


def draw_attention_inputs(height, width, window, heads, is_cosine, is_shifted):
    torch.manual_seed(0)
    qkv = torch.randn(2, height, width, 96 * heads, requires_grad=True)
    bias = torch.randn(96 * heads, requires_grad=True)
    table = torch.randn((2 * window - 1) ** 2, heads, requires_grad=True)
    # At 100, a masked token can outweigh the others.
    logit_scale = torch.linspace(100, 3, heads, requires_grad=True) if is_cosine else None
    params = AttentionParams(bias, table, logit_scale, 1.0 if is_cosine else 0.3, window)
    return (
        qkv,
        params,
        WindowGrid(2, height, width, (window,) * 2, (is_shifted * (window // 2),) * 2),
    )


def attend_map(qkv, params, grid, chunk_tokens=10**6):
    tokens, outputs, rows = qkv.flatten(0, 2), [], []
    for chunk in get_window_chunks(grid, chunk_tokens):
        padded = F.pad(tokens[chunk.rows], (0, 0, 0, chunk.padded_row_count - len(chunk.rows)))
        output = attend_chunk(params, grid.window, padded, chunk)
        assert not output[len(chunk.rows) :].any()
        outputs.append(output[: len(chunk.rows)])
        rows.append(chunk.rows)
    return torch.cat(outputs)[torch.cat(rows).argsort()].view(*qkv.shape[:3], -1)


@pytest.mark.parametrize("is_cosine", [False, True])
@settings(max_examples=15)
@given(
    st.integers(1, 30),
    st.integers(1, 30),
    st.integers(2, 17),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from([60, 10**6]),
)
@example(14, 14, 7, 3, True, 10**6)
@example(20, 40, 16, 2, True, 60)
@example(33, 5, 32, 1, True, 60)
def test_attention_and_its_gradients(
    is_cosine, height, width, window, heads, is_shifted, chunk_tokens
):
    qkv, params, grid = draw_attention_inputs(height, width, window, heads, is_cosine, is_shifted)
    leaves = [x for x in (qkv, *params[:3]) if x is not None]
    bias, table, logit_scale = (None if x is None else x.double() for x in params[:3])
    expected = reference.window_attention(
        qkv + bias, bias, table, logit_scale, params.scale, window, grid.shift[0]
    )
    actual, grad_output = attend_map(qkv, params, grid, chunk_tokens), torch.randn(expected.shape)
    results = [(y, *torch.autograd.grad(y, leaves, grad_output)) for y in (actual, expected)]
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-4 * (1 + expected.norm())


def test_without_openmp_threads_give_the_same_bits(monkeypatch):
    qkv, params, grid = draw_attention_inputs(30, 23, 7, 2, is_cosine=True, is_shifted=True)

    def compute_all():
        output = attend_map(qkv, params, grid)
        return output, *torch.autograd.grad(output.sin().sum(), (qkv, *params[:3]))

    expected = compute_all()
    monkeypatch.setattr(runtime, "get_openmp_launcher", lambda: None)
    assert_close(compute_all(), expected, atol=0, rtol=0)


def test_a_strided_tensor_is_refused():
    with pytest.raises(ValueError, match="contiguous"):
        runtime.launch_kernel(print, 1, torch.zeros(4, 4).T)
