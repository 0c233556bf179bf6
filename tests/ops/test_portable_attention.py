import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from swin_det.ops.portable_attention import l2_normalize_and_scale


@given(st.tuples(*[st.integers(1, 3)] * 3, st.integers(2, 5)))
def test_values_and_two_orders_of_gradients(shape):
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    scales = (100 * torch.rand(shape[2], dtype=torch.float64)).requires_grad_()
    assert_close(l2_normalize_and_scale(x, scales), F.normalize(x, dim=-1) * scales[:, None])
    assert torch.autograd.gradcheck(l2_normalize_and_scale, (x, scales), fast_mode=True)
    assert torch.autograd.gradgradcheck(l2_normalize_and_scale, (x, scales), fast_mode=True)


def test_a_zero_vector_stays_zero_and_gets_no_gradient():
    x, scales = torch.zeros(1, 2, 3, 4, requires_grad=True), torch.ones(3, requires_grad=True)
    scaled = l2_normalize_and_scale(x, scales)
    scaled.sum().backward()
    assert not (scaled.any() or x.grad.any() or scales.grad.any())
