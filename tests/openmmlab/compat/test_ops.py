"""The ops behind `mmcv.ops`, called as mmdet calls them on CUDA."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck
from torch.testing import assert_close

from swin_det.openmmlab.compat.extension import MissingOpError, is_stub_in_use

# isort: split
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import (
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn_pytorch,
)
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

pytestmark = pytest.mark.skipif(not is_stub_in_use(), reason="compiled mmcv is in use")
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def make_leaf(*shape):
    return torch.rand(*shape, dtype=torch.float64, requires_grad=True)


def assert_same_with_gradients(actual, expected, inputs):
    assert_close(actual, expected)
    weights = torch.rand_like(expected)
    assert_close(*(torch.autograd.grad(out, inputs, weights) for out in (actual, expected)))


def greedy_nms(boxes, scores, threshold, offset):
    def area(x1, y1, x2, y2):
        return max(x2 - x1 + offset, 0) * max(y2 - y1 + offset, 0)

    def iou(a, b):
        intersection = area(*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:]))
        return intersection / (area(*a) + area(*b) - intersection)

    kept = []
    for index in scores.argsort(descending=True).tolist():
        if all(iou(boxes[index].tolist(), boxes[other].tolist()) <= threshold for other in kept):
            kept.append(index)
    return kept


@given(st.integers(0, 30), st.floats(0.1, 0.9), st.sampled_from([0, 1]), st.integers(0, 999))
def test_nms_is_greedy_suppression(count, threshold, offset, seed):
    torch.manual_seed(seed)
    top_left = torch.rand(count, 2) * 10
    boxes, scores = (
        torch.cat([top_left, top_left + 1 + torch.rand(count, 2) * 9], 1),
        torch.rand(count),
    )
    _, kept = ops.nms(boxes, scores, threshold, offset)
    assert kept.tolist() == greedy_nms(boxes, scores, threshold, offset)


@pytest.mark.parametrize(
    ("method", "weight"), [("naive", 0), ("linear", 0.5), ("gaussian", math.exp(-0.25 / 0.5))]
)
def test_soft_nms_decays_overlapping_scores(device, method, weight):
    boxes = torch.tensor([[0, 0, 10, 5], [0, 0, 10, 10], [20, 20, 30, 30], [5, 5, 5, 5.0]])
    scores = torch.tensor([0.8, 0.9, 0.6, 0.01])  # The first two have an IoU of 0.5.
    detections, kept = ops.soft_nms(boxes, scores, 0.5, method=method)
    expected = {1: 0.9, 2: 0.6, **({0: 0.8 * weight} if weight else {}), 3: 0.01}
    assert kept.tolist() == list(expected)
    assert detections[:, 4].tolist() == pytest.approx(list(expected.values()))
    assert_close(detections[:, :4], boxes[kept])
    assert scores.tolist() == pytest.approx([0.8, 0.9, 0.6, 0.01])


@given(st.integers(0, 30), st.floats(0.1, 0.9), st.sampled_from([0, 1]), st.integers(0, 999))
def test_naive_soft_nms_and_nms_match_keep_what_nms_keeps(count, threshold, offset, seed):
    torch.manual_seed(seed)
    top_left, scores = torch.rand(count, 2) * 10, 0.1 + torch.rand(count)
    boxes = torch.cat([top_left, top_left + 1 + torch.rand(count, 2) * 9], 1)
    actual = ops.soft_nms(boxes, scores, threshold, method="naive", offset=offset)
    assert_close(actual, ops.nms(boxes, scores, threshold, offset))
    groups = ops.nms_match(torch.cat([boxes, scores[:, None]], 1), threshold)
    assert [int(group[0]) for group in groups] == ops.nms(boxes, scores, threshold)[1].tolist()
    assert sorted(int(index) for group in groups for index in group) == list(range(count))


def test_nms_takes_half_precision_scores_under_autocast(device):
    boxes = torch.tensor([[0, 0, 9, 9], [1, 1, 9, 9], [20, 20, 30, 30.0]])
    with torch.autocast(device, torch.bfloat16):
        _, kept = ops.nms(boxes, torch.tensor([0.5, 0.9, 0.1]).bfloat16(), 0.5)
    assert kept.tolist() == [1, 2]


@pytest.mark.parametrize("aligned", [True, False])
def test_roi_align_averages_bilinear_samples(device, aligned):
    features, scale = make_leaf(2, 3, 9, 11), 0.5
    rois = torch.tensor([[1, 2.2, 3.1, 17.0, 14.5], [0, 4, 2, 9.5, 8]], dtype=torch.float64)

    def sampled(image, x1, y1, x2, y2):
        xs = x1 + (x2 - x1) * (torch.arange(8, dtype=torch.float64) + 0.5) / 8
        ys = y1 + (y2 - y1) * (torch.arange(6, dtype=torch.float64) + 0.5) / 6
        points = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1) * scale - 0.5 * aligned
        grid = points / torch.tensor([10, 8]) * 2 - 1
        return F.grid_sample(features[int(image), None], grid[None], align_corners=True)

    expected = F.avg_pool2d(torch.cat([sampled(*roi) for roi in rois]), 2)
    actual = ops.roi_align(features, rois, (3, 4), scale, 2, "avg", aligned)
    assert_same_with_gradients(actual, expected, features)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_roi_align_keeps_coordinates_in_float32_under_autocast(device, dtype):
    features = torch.rand(1, 2, 8, 1400).to(dtype).requires_grad_()
    exact = features.detach().float().requires_grad_()
    rois = torch.tensor([[0, 1301.3, 1, 1305.6, 6]])
    with torch.autocast(device, dtype):
        pooled = ops.roi_align(features, rois, 3)
    expected = ops.roi_align(exact, rois, 3)
    (pooled.sum() + expected.sum()).backward()
    assert_close(pooled, expected.to(dtype))
    assert_close(features.grad, exact.grad.to(dtype))


def test_roi_align_takes_no_rois(device):
    features = make_leaf(1, 2, 4, 4)
    pooled = ops.roi_align(features, torch.zeros(0, 5), 7)
    pooled.sum().backward()
    assert pooled.shape == (0, 2, 7, 7)
    assert not features.grad.any()


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
def test_focal_loss_is_the_one_mmdet_uses_on_cpu(device, reduction, weighted):
    logits = (make_leaf(6, 4) - 0.5) * 20
    labels = torch.tensor([0, 3, 4, 1, 4, 2])  # 4 is the background.
    weight = torch.tensor([2, 3, 0.5, 4.0]) if weighted else None
    per_sample = torch.tensor([2, 4, 1, 3, 1, 0.5]) if weighted else None
    logits = logits.detach().requires_grad_()
    targets = F.one_hot(labels, 5)[:, :4]
    expected = py_sigmoid_focal_loss(logits, targets, per_sample, 1.5, 0.3, reduction)
    actual = ops.sigmoid_focal_loss(logits, labels, 1.5, 0.3, weight, reduction)
    assert_same_with_gradients(actual, expected, logits)


def test_deformable_attention_is_the_one_mmcv_uses_on_cpu(device):
    shapes, starts = torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20])
    inputs = value, locations, weights = (
        make_leaf(2, 26, 2, 3),
        make_leaf(2, 7, 2, 2, 4, 2),
        make_leaf(2, 7, 2, 2, 4),
    )
    actual = MultiScaleDeformableAttnFunction.apply(value, shapes, starts, locations, weights, 64)
    expected = multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)
    assert_same_with_gradients(actual, expected, inputs)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("biased", [False, True])
def test_deformable_convolution_with_whole_offsets_is_a_shifted_convolution(device, groups, biased):
    features, weight = make_leaf(2, 4, 9, 8), make_leaf(6, 4 // groups, 3, 3)
    bias = make_leaf(6) if biased else None
    offset = torch.zeros(2, 9, 2, 3, 3, dtype=torch.float64)
    offset[:, :, 0] = 1  # One row down.
    mask = torch.full((2, 9, 3, 3), 0.5, dtype=torch.float64)
    actual = ops.modulated_deform_conv2d(
        features, F.pad(offset.flatten(1, 2), (0, 0, 0, 1)), F.pad(mask, (0, 0, 0, 1)),
        weight, bias, 2, 0, 1, groups, 1,
    )  # fmt: skip
    expected = F.conv2d(features[:, :, 1:] / 2, weight, bias, stride=2, groups=groups)
    assert_same_with_gradients(actual[:, :, :3], expected, [features, weight, *[bias] * biased])


@pytest.mark.parametrize("groups", [1, 2])
def test_dcn_v1_with_zero_offsets_is_a_convolution(device, groups):
    inputs = features, weight = make_leaf(2, 4, 9, 8), make_leaf(6, 4 // groups, 3, 2)
    geometry = (2, 1), (0, 1), (1, 2), groups  # Stride, padding and dilation differ by axis.
    expected = F.conv2d(features, weight, None, *geometry)
    offset = features.new_zeros(2, 12, *expected.shape[2:])
    actual = ops.deform_conv2d(features, offset, weight, *geometry)
    assert_same_with_gradients(actual, expected, inputs)


def test_dcn_v1_has_gradients_for_offsets(device):
    inputs = make_leaf(1, 1, 3, 3), make_leaf(1, 8, 2, 2), make_leaf(2, 1, 2, 2)
    assert gradcheck(ops.deform_conv2d, inputs, nondet_tol=1e-9)


def test_deformable_convolution_has_gradients_for_offsets_and_masks(device):
    inputs = (
        make_leaf(1, 1, 3, 3),
        make_leaf(1, 8, 2, 2),
        make_leaf(1, 4, 2, 2),
        make_leaf(2, 1, 2, 2),
        make_leaf(2),
    )
    assert gradcheck(ops.modulated_deform_conv2d, inputs, nondet_tol=1e-9)


def test_deformable_convolution_reads_the_start_of_oversized_offsets_as_dyhead_needs(device):
    features, weight = make_leaf(2, 1, 3, 3), make_leaf(1, 1, 2, 2)
    fields = make_leaf(2, 8, 2, 2), make_leaf(2, 4, 2, 2)
    oversized = [F.pad(f.flatten(1), (0, 3 * f[0].numel())).view(2, -1, 4, 4) for f in fields]
    expected = ops.modulated_deform_conv2d(features, *fields, weight)
    assert_close(ops.modulated_deform_conv2d(features, *oversized, weight), expected)


def test_missing_op_error_names_op_and_pickles():
    with pytest.raises(MissingOpError, match=r"nms_rotated.*compiled mmcv") as raised:
        ops.nms_rotated(torch.rand(2, 5), torch.rand(2), 0.5)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    with pytest.raises(MissingOpError, match="max"):
        ops.roi_align(torch.rand(1, 1, 4, 4), torch.ones(1, 5), 2, 1.0, 0, "max")
