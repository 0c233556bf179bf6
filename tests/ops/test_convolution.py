import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from swin_det.ops import linear
from swin_det.ops.cpu import winograd as convolution
from swin_det.ops.cpu.winograd import (
    flatten_pixels_for_gather,
    map_conv3x3,
    should_use_winograd,
    winograd_conv3x3,
)
from tests.reference import relative_error


def direct(x, weight, bias):
    return F.conv2d(x, weight, bias, padding=1)


def operands(batch, height, width, channels=(3, 5), dtype=torch.float64):
    torch.manual_seed(0)
    shapes = (batch, channels[0], height, width), (channels[1], channels[0], 3, 3), channels[1:]
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return inputs, torch.randn(batch, channels[1], height, width, dtype=dtype)


def with_gradients(conv, inputs, grad):
    output = conv(*inputs)
    return output, *torch.autograd.grad(output, inputs, grad)


@given(st.integers(1, 9), st.integers(1, 45), st.integers(1, 45), st.sampled_from([0, 0.02, 1]))
def test_any_size_and_any_sparsity_match_torch(batch, height, width, density):
    inputs, grad = operands(batch, height, width)
    grad *= torch.rand(batch, 1, height, width) < density
    torch.testing.assert_close(
        with_gradients(winograd_conv3x3, inputs, grad), with_gradients(direct, inputs, grad)
    )


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(("size", "channels"), [((1, 28, 30), (256, 256)), ((9, 14, 14), (24, 45))])
def test_float32_stays_within_a_few_roundings(size, channels, onednn, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: onednn)
    monkeypatch.setattr(convolution, "_TILES_PER_CHUNK", 50)
    inputs, grad = operands(*size, channels, torch.float32)
    exact = with_gradients(direct, [x.double() for x in inputs], grad.double())
    for actual, expected in zip(with_gradients(winograd_conv3x3, inputs, grad), exact, strict=True):
        assert relative_error(actual, expected) < 3e-6


def test_a_function_of_each_pixel_is_applied_on_the_way():
    inputs, _ = operands(5, 7, 10)
    actual = map_conv3x3(*inputs, lambda rows: rows.relu().sum(1, keepdim=True))
    torch.testing.assert_close(actual, direct(*inputs).relu().sum(1, keepdim=True))


def test_the_gradients_of_several_readers_share_one_map():
    maps = torch.randn(2, 3, 4, 5, requires_grad=True) * 1
    readers, addresses = [flatten_pixels_for_gather(maps) for _ in range(2)], []
    for tensor in (maps, *readers):
        tensor.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    (grad,) = torch.autograd.grad(readers[0].mul(2).sum() + readers[1].mul(3).sum(), maps)
    assert torch.equal(grad, torch.full_like(maps, 5))
    assert addresses[-1] in addresses[:2]


def test_backward_visits_only_tiles_with_a_gradient(monkeypatch):
    (x, weight, bias), grad = operands(1, 40, 40)
    output, visited = winograd_conv3x3(x, weight, bias), []
    times = convolution._Filters.multiply
    monkeypatch.setattr(
        convolution._Filters, "multiply", lambda self, x: visited.append(len(x)) or times(self, x)
    )
    grad.zero_()
    grad[0, :2, 5, 5], grad[0, 0, 30, 9] = torch.tensor([1, -1]), torch.nan
    output.backward(grad)
    assert visited == [2]
    assert weight.grad.isnan().any()


@pytest.mark.parametrize("learnt", [0, 1])
def test_frozen_operands_no_bias_and_an_in_place_relu(learnt):
    (*inputs, _), grad = operands(2, 9, 7)
    inputs[1 - learnt].requires_grad_(False)
    results = [
        torch.autograd.grad(conv(*inputs, None).relu_(), inputs[learnt], grad)
        for conv in (winograd_conv3x3, direct)
    ]
    torch.testing.assert_close(*results)


def test_it_is_chosen_for_large_float_maps_only():
    x, weight = torch.empty(1, 256, 50, 76), torch.empty(256, 256, 3, 3)
    assert should_use_winograd(x, weight)
    assert not should_use_winograd(x[:, :, :8], weight)
    assert not should_use_winograd(x[:0], weight)
    assert not should_use_winograd(x.bfloat16(), weight.bfloat16())
    assert not should_use_winograd(x.to("meta"), weight.to("meta"))
    with torch.autocast("cpu"):
        assert not should_use_winograd(x, weight)
