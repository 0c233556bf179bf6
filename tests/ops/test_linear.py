import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from swin_det.ops import linear as module
from swin_det.ops.cpu.policy import override_policy
from swin_det.ops.execution import checkpoint_activations
from swin_det.ops.linear import is_mkl_on_amd, linear, onednn_is_faster

sides = st.integers(1, 40) | st.sampled_from([16, 32, 48])  # The kernel takes whole vectors.


@pytest.fixture(
    scope="module", autouse=True, params=["MKL", "the kernel", "oneDNN", "oneDNN's convolution"]
)
def route(request):
    if "oneDNN" in request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    min_rows = 0 if "convolution" in request.param else 10**9
    policy = override_policy(min_convolution_rows=min_rows, min_convolution_rows_per_channel=0)
    with pytest.MonkeyPatch.context() as patch, policy:
        patch.setattr(module, "onednn_is_faster", lambda: "oneDNN" in request.param)
        patch.setattr(module, "is_mkl_on_amd", lambda: "kernel" in request.param)
        yield request.param


@given(st.lists(sides, max_size=2), sides, sides, st.booleans(), st.tuples(*[st.booleans()] * 2))
def test_values_and_two_orders_of_gradients_match_torch(rows, inputs, outputs, strided, needs_grad):
    torch.manual_seed(0)
    shapes = [(*rows, inputs), (outputs, inputs), (outputs,)]
    operands = [torch.randn(*shape, 1 + strided)[..., 0] for shape in shapes]

    def compute_results(function, dtype):
        flagged = zip(operands, (*needs_grad, True), strict=True)
        tensors = [x.to(dtype).detach().requires_grad_(flag) for x, flag in flagged]
        leaves = [x for x in tensors if x.requires_grad]
        y = function(*tensors)
        first = torch.autograd.grad(y.square().mean(), leaves, create_graph=True)
        return y, *first, *torch.autograd.grad(sum(g.square().mean() for g in first), leaves)

    actual, expected = (
        compute_results(linear, torch.float32),
        compute_results(F.linear, torch.float64),
    )
    assert_close(actual, expected, check_dtype=False, atol=1e-3, rtol=1e-3)


def test_the_result_can_be_changed_in_place():
    x, weight = torch.randn(2, 5, 8, requires_grad=True), torch.randn(3, 8)
    gradients = [torch.autograd.grad(f(x, weight).relu_().sum(), x) for f in (linear, F.linear)]
    assert_close(*gradients)


def test_recomputation_stops_short_of_the_last_matmul():
    x, weight = torch.randn(5, 8, requires_grad=True), torch.randn(3, 8, requires_grad=True)
    y = checkpoint_activations(lambda x: linear(x.sin(), weight), x)
    aten = torch.ops.aten
    counts = dict.fromkeys(
        [aten.mm, aten.convolution, torch.ops.mkldnn._linear_pointwise], lambda *_, **__: 1
    )
    counts[aten.convolution_backward] = lambda *_, **__: 2
    with FlopCounterMode(display=False, custom_mapping=counts) as counter:
        y.sum().backward()
    assert counter.get_total_flops() == 2


@given(sides, sides, sides, st.sampled_from([torch.bfloat16, torch.float16]), st.booleans())
def test_autocast_gives_torchs_values_and_types(rows, inputs, outputs, dtype, with_bias):
    torch.manual_seed(0)
    shapes = [(2, rows, inputs), (outputs, inputs), (outputs,)][: 2 + with_bias]
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def compute_results(function):
        with torch.autocast("cpu", dtype):
            y = function(*operands)
        return y, *torch.autograd.grad(y, operands, torch.ones_like(y))

    assert_close(compute_results(linear), compute_results(F.linear), atol=0.1, rtol=0.02)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="torch was built without MKL")
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_f": True}, True),
        ({"cpu_name": "AMD EPYC", "avx512_f": False}, False),
        ({"cpu_name": "Intel Xeon", "avx512_f": True}, False),
    ],
)
def test_onednn_is_chosen_only_where_mkl_leaves_avx512_unused(monkeypatch, cpu, expected):
    assert cpu.keys() <= torch.cpu.get_capabilities().keys()
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    monkeypatch.setattr(module, "is_mkl_on_amd", is_mkl_on_amd.__wrapped__)
    assert onednn_is_faster.__wrapped__() is expected
