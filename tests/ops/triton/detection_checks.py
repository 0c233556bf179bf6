"""The detection kernels against torchvision and mmdet. Each check takes the device first."""

import contextlib
from unittest import mock

import numpy as np
import torch
import torchvision.ops
from torch.testing import assert_close

from swin_det.ops import assignment, boxes, losses, mask_pasting, roi_align
from swin_det.ops.backend import force_backend, verify_kernel
from swin_det.structures.masks import RLEMasks


@contextlib.contextmanager
def run_kernels(device):
    """Select Triton, and fail if no kernel runs or if the interpreter leaves a launch's tensors."""
    from triton.runtime import JITFunction, interpreter

    function_type = interpreter.InterpretedFunction if device == "cpu" else JITFunction
    launch, launched, extents = function_type.run, [], []

    def record_launch(kernel, *arguments, **options):
        extents[:] = [(x.data_ptr(), x.nbytes) for x in arguments if torch.is_tensor(x)]
        launched.append(kernel)
        return launch(kernel, *arguments, **options)

    def check_access(name, pointer_index, mask_index):
        access = getattr(interpreter.interpreter_builder, name)

        def checked(*arguments):
            pointers, mask = arguments[pointer_index].data, arguments[mask_index].data
            addresses = pointers[np.broadcast_to(mask, pointers.shape).astype(bool)]
            inside = [(addresses >= start) & (addresses < start + size) for start, size in extents]
            assert np.any(inside, 0).all(), f"{launched[-1].__name__} is out of bounds"
            return access(*arguments)

        return mock.patch.object(interpreter.interpreter_builder, name, checked)

    with (
        force_backend("triton"),
        mock.patch.object(function_type, "run", record_launch),
        check_access("create_masked_load", 0, 1),
        check_access("create_masked_store", 0, 2),
        check_access("create_atomic_rmw", 1, 3),
        mock.patch("swin_det.ops.backend.logger") as logger,
    ):
        yield
    assert launched and not logger.warning.called


def draw_boxes(seed, *shape, extent=40):
    """A coarse grid makes ties, duplicates and empty boxes common."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(extent, (*shape, 4), generator=generator) * 1.1
    return torch.cat([values[..., :2], values[..., :2] + values[..., 2:]], -1)


def assigns_as_mmdet(device, seed, min_pos_iou, shares_priors):
    from mmdet.models.task_modules import MaxIoUAssigner
    from mmengine.structures import InstanceData

    priors = draw_boxes(seed, 1 if shares_priors else 3, 700, extent=6)
    gt_boxes, counts = draw_boxes(seed + 1, 3, 9, extent=6), torch.tensor([9, 0, 4])
    is_valid = torch.rand(3, 700, generator=torch.Generator().manual_seed(seed)) < 0.8
    thresholds = assignment.IoUThresholds(0.7, 0.3, min_pos_iou)
    with run_kernels(device):
        inputs = (x.to(device) for x in (priors, is_valid, gt_boxes, counts))
        actual, max_ious = (x.cpu() for x in assignment.assign_max_iou(*inputs, thresholds))
    assigner = MaxIoUAssigner(0.7, 0.3, min_pos_iou or 0, match_low_quality=min_pos_iou is not None)
    for image, (rows, count) in enumerate(zip(is_valid, counts, strict=True)):
        gt = InstanceData(bboxes=gt_boxes[image, :count], labels=torch.arange(count))
        expected = assigner.assign(InstanceData(priors=priors.expand(3, -1, -1)[image, rows]), gt)
        assert torch.equal(actual[image, rows], expected.gt_inds)
        assert torch.equal(max_ious[image, rows], expected.max_overlaps)
        assert (actual[image, ~rows] == -1).all()


def suppresses_as_torchvision(device, box_count, has_labels):
    generator = torch.Generator().manual_seed(box_count)
    candidates = draw_boxes(box_count, 3, box_count)
    # A chain in which each box suppresses only the next takes the most iterations.
    candidates[2] = torch.tensor([0.0, 0, 10, 10]) + torch.arange(box_count)[:, None] * 1.5
    scores = torch.rand(3, box_count, generator=generator).mul(50).floor() / 50
    scores[0, ::3], scores[1], scores[2] = -1, -1, torch.linspace(1, 0, box_count)
    labels = torch.randint(3 if has_labels else 1, scores.shape, generator=generator)
    with run_kernels(device):
        inputs = candidates.to(device), scores.to(device), 0.4713
        actual = boxes.suppress_overlaps(*inputs, labels.to(device) if has_labels else None)
    expected = torch.full_like(scores, -1)
    for group, label in np.ndindex(3, 3):
        rows = ((scores[group] >= 0) & (labels[group] == label)).nonzero()[:, 0]
        kept = rows[torchvision.ops.nms(candidates[group, rows], scores[group, rows], 0.4713)]
        expected[group, kept] = scores[group, kept]
    assert torch.equal(actual.cpu(), expected)


def aligns_as_torchvision(device, dtype, sampling_ratio):
    """Two calls share a gradient. The boxes include empty, outside and very large ones."""
    generator, scales = torch.Generator().manual_seed(0), (0.5, 0.25, 0.125)
    maps = [
        torch.randn(2, 12, *size, generator=generator).to(dtype)
        for size in ((21, 26), (11, 13), (6, 7))
    ]
    special = [
        [5, 5, 5, 5],
        [-30, -30, -9, -9],
        [-20, -20, 90, 70],
        [50, 40, 53, 43],
        [9, 3, 9, 30],
    ]
    coordinates = torch.cat([torch.tensor(special), draw_boxes(0, 4) - 3])
    indices = torch.arange(len(coordinates))
    rois, levels = torch.cat([indices[:, None] % 2, coordinates], 1), (indices + 2) % 3

    def differentiate(align, inputs):
        inputs = [x.requires_grad_() for x in inputs]
        outputs = align(inputs, [(2, 3), (1, 1)])
        gradients = torch.autograd.grad(sum(x.float().sin().sum() for x in outputs), inputs)
        return [x.detach().float().cpu() for x in (*outputs, *gradients)]

    def align_with_kernel(inputs, sizes):
        pyramid, arguments = roi_align.FeaturePyramid(inputs), (rois.to(device), levels.to(device))
        return [pyramid.roi_align(*arguments, scales, size, sampling_ratio) for size in sizes]

    def align_with_torchvision(inputs, sizes):
        def align(size):
            arguments = zip(inputs, scales, strict=True)
            return [
                torchvision.ops.roi_align(x, rois, size, scale, sampling_ratio, aligned=True)
                for x, scale in arguments
            ]

        return [torch.stack(align(size))[levels, indices] for size in sizes]

    with run_kernels(device):
        actual = differentiate(align_with_kernel, [x.to(device, copy=True) for x in maps])
    expected = differentiate(align_with_torchvision, [x.float() for x in maps])
    tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
    assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def reads_zero_padded_patches(device):
    features = torch.randn(1, 4, 3, 5, generator=torch.Generator().manual_seed(0))
    rois = torch.tensor([[0.0, x - 1, y - 1, x + 2, y + 2] for y, x in np.ndindex(3, 5)])
    rois[:, 1:] *= 6
    with run_kernels(device):
        arguments = rois.to(device), torch.zeros(15, dtype=torch.int64, device=device)
        pyramid = roi_align.FeaturePyramid([features.to(device)])
        actual = pyramid.roi_align(*arguments, (1 / 6,), (3, 3), 1, margin=0.5)
    assert_close(actual.flatten(1).cpu(), torch.nn.functional.unfold(features, 3, padding=1)[0].T)


def survives_diverged_boxes(device):
    nan, inf = torch.nan, torch.inf
    rois = torch.tensor([[0, nan, nan, nan, nan], [0, -inf, 0, inf, 5], [7, 0, 0, -9, -9]])
    levels = torch.tensor([-(2**63), 0, 99])
    features = torch.ones(1, 4, 6, 6, device=device, requires_grad=True)
    with run_kernels(device), np.errstate(all="ignore"):
        pyramid = roi_align.FeaturePyramid([features])
        pooled = pyramid.roi_align(rois.to(device), levels.to(device), (1.0,), (2, 2), 0)
        pooled.sum().backward()
    assert not pooled.any() and not features.grad.any()


def crops_masks_as_mmdet(device, size):
    from mmdet.structures.mask import BitmapMasks

    pixels = np.random.default_rng(0).random((3, 45, 60)) < np.array([0.8, 0, 1])[:, None, None]
    runs = RLEMasks.from_dense(pixels, 45, 60).runs
    offsets = runs[:, 0].searchsorted(np.arange(4)).astype(np.int32)
    special = torch.tensor([[0.0, 0, 60, 45], [0, 0, 0, 0], [58.5, 43.2, 60, 45]])
    crops = torch.cat([special, draw_boxes(1, 4, extent=20)])
    instances, mask_sizes = torch.arange(7) % 3, torch.tensor([[60.0, 45]] * 7)
    with run_kernels(device):
        inputs = (
            torch.as_tensor(x).to(device) for x in (runs, offsets, crops, instances, mask_sizes)
        )
        actual = mask_pasting.compute_mask_targets(*inputs, size)
    masks = BitmapMasks(pixels.astype(np.uint8), 45, 60)
    expected = masks.crop_and_resize(crops, size, instances, binarize=False).masks
    assert_close(actual.cpu(), torch.from_numpy(expected), atol=2e-5, rtol=0)


def sums_focal_loss_as_mmdet(device, dtype, gamma):
    from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

    generator = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(700, 5, generator=generator) - 3).to(dtype)
    logits[0, :2] = torch.tensor([90, -90])
    labels, weights = torch.randint(6, (700,), generator=generator), (torch.arange(700) % 3).float()
    inputs, reference = logits.to(device, copy=True), logits.double().requires_grad_()
    with run_kernels(device):
        arguments = inputs.requires_grad_(), labels.to(device), weights.to(device), 0.25, gamma
        actual = losses.sum_focal_loss(*arguments)
        (3 * actual).backward()
    targets = torch.nn.functional.one_hot(labels, 6)[:, :5]
    expected = py_sigmoid_focal_loss(reference, targets, weights, gamma, 0.25, "sum")
    (3 * expected).backward()
    assert_close(actual.cpu(), expected.float(), rtol=1e-5, atol=0)
    assert_close(inputs.grad.cpu(), reference.grad.to(dtype))


def passes_first_use_checks(device):
    device = torch.device(device)
    for check, *variant in [
        (assignment.check_assignment,),
        (boxes.check_nms, 64, True),
        (roi_align.check_roi_align, 8),
        (mask_pasting.check_mask_targets, (6, 6)),
        (losses.check_focal_loss, 3),
    ]:
        assert verify_kernel(check, device, torch.float32, *variant)
        for actual, expected in check(device, torch.float32, *variant):
            assert expected.any()
            assert_close(actual, expected, atol=1e-4, rtol=1e-4)
