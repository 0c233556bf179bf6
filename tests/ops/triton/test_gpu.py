"""What the interpreter cannot show: bfloat16, real sizes, and the absence of synchronization."""

import contextlib

import pytest
import torch

from swin_det.ops import windows
from swin_det.ops.triton.attention import fused_window_attention
from tests.ops.triton import checks
from tests.ops.triton.checks import CASES, LARGE_CASES, NEEDS_GPU, SMALL, Case
from tests.reference import relative_error

pytestmark = NEEDS_GPU
versions = pytest.mark.parametrize("version", [1, 2], ids="V{}".format)
archs = pytest.mark.parametrize("arch", ["swin_t", "swinv2_t"])


@versions
@pytest.mark.parametrize("case", CASES + LARGE_CASES, ids=str)
def test_bfloat16_matches_reference(case, version):
    checks.matches_reference("cuda", case, version, torch.bfloat16)


@pytest.mark.parametrize("check", [checks.sharpest_cosine, checks.zero_vectors_get_no_gradient])
def test_bfloat16_edge_cases(check):
    check("cuda", SMALL, torch.bfloat16)


@versions
@pytest.mark.parametrize("dtype", checks.TOLERANCES, ids=str)
@pytest.mark.parametrize("window", [7, 12])
def test_long_pipelined_loops_match_reference(monkeypatch, window, version, dtype):
    monkeypatch.setattr("swin_det.ops.triton.attention.count_multiprocessors", lambda device: 0)
    case = Case(window, window // 2, height=17, width=25, batch=2, heads=3)
    checks.matches_reference("cuda", case, version, dtype)


@versions
def test_tf32_matches_reference(version):
    inputs = checks.make_inputs(CASES[1], version, torch.float32, "cuda")
    with checks.float32_matmul_precision("high"):
        checks.assert_matches_reference(CASES[1], inputs, 1e-2)


@contextlib.contextmanager
def forbid_host_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("window", [7, 12])
def test_repeats_exactly_and_never_synchronizes(window):
    case = Case(window, window // 2, height=200, width=336, batch=2, heads=3)
    inputs = checks.make_inputs(case, 2, torch.bfloat16, "cuda")
    first = checks.differentiate(fused_window_attention, case, inputs)
    with forbid_host_synchronization():
        second = checks.differentiate(fused_window_attention, case, inputs)
    checks.assert_close(second, first, 0)


@archs
@pytest.mark.parametrize(
    ("batch", "dtype"),
    [
        pytest.param(2, torch.float32, marks=pytest.mark.slow),
        (2, torch.bfloat16),
        (8, torch.bfloat16),
    ],
    ids=str,
)
def test_full_size_backbone_matches_portable(arch, batch, dtype):
    size, options = (batch, 3, 800, 1344), {"with_cp": batch > 2}
    checks.backbone_matches_portable("cuda", arch, dtype, size, options, float32_tolerance=2e-3)


@archs
@pytest.mark.parametrize("path", ["portable", "triton"])
def test_backbone_never_synchronizes_at_a_new_size(arch, path):
    model = checks.make_backbone("cuda", arch, path, {"drop_path_rate": 0.2})

    def step(*size):
        with torch.autocast("cuda", torch.bfloat16):
            maps = model(torch.randn(2, 3, *size, device="cuda"))
        sum(level.float().square().mean() for level in maps).backward()

    step(256, 320)
    with forbid_host_synchronization():
        step(410, 333)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("path", ["portable", "triton"])
@pytest.mark.parametrize("with_cp", [False, True])
def test_a_captured_step_replays_the_eager_one(path, with_cp):
    options = dict(depths=(2, 2), drop_path_rate=0.5, with_cp=with_cp)
    model = checks.make_backbone("cuda", "swin_t", path, options)
    images, graph = torch.randn(4, 3, 70, 90, device="cuda"), torch.cuda.CUDAGraph()

    def compute_gradient():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = sum(level.sin().sum() for level in model(images))
        return torch.autograd.grad(loss, model.patch_embed.projection.weight)[0]

    torch.manual_seed(0)
    expected = compute_gradient()
    with torch.cuda.graph(graph):
        actual = compute_gradient()
    windows.clear_caches()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    graph.replay()
    assert relative_error(actual, expected) < 2e-2
