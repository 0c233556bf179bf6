"""Where compiled mmcv is installed: its ops and ours give the same values and gradients."""

import sys
from functools import partial

import pytest
import torch

from swin_det.openmmlab.compat import ops as stub_ops
from swin_det.openmmlab.compat.extension import is_stub_in_use

# isort: split
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

pytestmark = pytest.mark.skipif(is_stub_in_use(), reason="needs compiled mmcv")


def make_leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def boxes(count):
    top_left = torch.rand(count, 2) * 100 - 10  # Some reach outside the map.
    return torch.cat([top_left, top_left + torch.rand(count, 2) * 50], 1)


def nms(offset):
    return ops.nms(boxes(2000), torch.rand(2000), 0.5, offset)[0], []


def run_soft_nms(method, offset):
    detections, kept = ops.soft_nms(boxes(2000), torch.rand(2000), 0.3, 0.5, 0.01, method, offset)
    return torch.cat([detections, kept[:, None]], 1), []


def run_nms_match():
    groups = ops.nms_match(torch.cat([boxes(500), torch.rand(500, 1)], 1), 0.3)
    return torch.cat([*groups, torch.tensor(list(map(len, groups)))]), []


def run_dcn_v1(stride, padding, dilation, output_size, groups):
    offset = make_leaf(2, 18 * groups, *output_size)
    inputs = [make_leaf(2, 4, 8, 10), offset, make_leaf(6, 4 // groups, 3, 3)]
    return ops.deform_conv2d(*inputs, stride, padding, dilation, groups, groups), inputs


def roi_align(sampling_ratio, aligned):
    features = make_leaf(2, 4, 25, 31)
    rois = torch.cat([torch.randint(2, (200, 1)), boxes(200)], 1)
    return ops.roi_align(features, rois, 7, 0.25, sampling_ratio, "avg", aligned), [features]


def deformable_convolution(stride, field_size, groups):
    fields = make_leaf(2, 18 * groups, *field_size), make_leaf(2, 9 * groups, *field_size)
    inputs = [make_leaf(2, 4, 8, 10), *fields, make_leaf(6, 4 // groups, 3, 3), make_leaf(6)]
    return ops.modulated_deform_conv2d(*inputs, stride, 1, 1, groups, groups), inputs


def focal_loss():
    logits = make_leaf(50, 7)
    return ops.sigmoid_focal_loss(logits, torch.randint(8, (50,)), 2, 0.25, None, "none"), [logits]


def deformable_attention():
    levels = torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20])
    value, *samples = inputs = [
        make_leaf(2, 26, 2, 4),
        make_leaf(2, 7, 2, 2, 4, 2),
        make_leaf(2, 7, 2, 2, 4),
    ]
    return MultiScaleDeformableAttnFunction.apply(value, *levels, *samples, 64), inputs


CPU_CASES = {
    "nms": partial(nms, 0),
    "nms with an offset": partial(nms, 1),
    "naive soft-NMS": partial(run_soft_nms, "naive", 0),
    "linear soft-NMS": partial(run_soft_nms, "linear", 0),
    "linear soft-NMS with an offset": partial(run_soft_nms, "linear", 1),
    "Gaussian soft-NMS": partial(run_soft_nms, "gaussian", 0),
    "nms_match": run_nms_match,
    "DCNv1": partial(run_dcn_v1, 1, 1, 1, (8, 10), 1),
    "DCNv1 in groups": partial(run_dcn_v1, (2, 1), (0, 1), (1, 2), (3, 8), 2),
    "roi_align": partial(roi_align, 0, True),
    "roi_align unaligned": partial(roi_align, 2, False),
    "convolution": partial(deformable_convolution, 1, (8, 10), 1),
    "convolution in groups": partial(deformable_convolution, 2, (4, 5), 2),
    "convolution as in DyHead": partial(deformable_convolution, 1, (16, 20), 1),
}
CUDA_CASES = {**CPU_CASES, "focal loss": focal_loss, "attention": deformable_attention}


def run_case(case, device):
    torch.manual_seed(0)
    with torch.device(device):
        output, inputs = case()
        return [output, *(torch.autograd.grad(output, inputs, output.cos()) if inputs else ())]


def assert_stub_matches(case, device, monkeypatch):
    expected = run_case(case, device)
    for name in (
        "nms",
        "roi_align",
        "deform_conv",
        "modulated_deform_conv",
        "focal_loss",
        "multi_scale_deform_attn",
    ):
        monkeypatch.setattr(sys.modules[f"mmcv.ops.{name}"], "ext_module", stub_ops)
    torch.testing.assert_close(run_case(case, device), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CPU_CASES)
def test_agree_on_cpu(name, monkeypatch):
    assert_stub_matches(CPU_CASES[name], "cpu", monkeypatch)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", CUDA_CASES)
def test_agree_on_cuda(name, monkeypatch):
    assert_stub_matches(CUDA_CASES[name], "cuda", monkeypatch)
