"""The detection kernels' results, in the interpreter and on a GPU, and their binaries."""

import pytest
import torch

from tests.ops.triton import detection_checks as checks

pytest.importorskip("triton")


@pytest.mark.parametrize("options", [(0, 0.3, True), (1, 0.0, False), (2, None, False)], ids=str)
def test_assignment_equals_mmdets(run, options):
    run(checks.assigns_as_mmdet, *options)


@pytest.mark.parametrize("options", [(1, False), (33, True), (300, False)], ids=str)
def test_nms_equals_torchvisions(run, options):
    run(checks.suppresses_as_torchvision, *options)


@pytest.mark.parametrize("options", [(torch.float32, 0), (torch.float16, 2)], ids=str)
def test_roi_align_equals_torchvisions(run, options):
    run(checks.aligns_as_torchvision, *options)


@pytest.mark.parametrize("size", [(28, 28), (5, 9)], ids=str)
def test_mask_targets_equal_mmdets(run, size):
    run(checks.crops_masks_as_mmdet, size)


@pytest.mark.parametrize("options", [(torch.float32, 2.0), (torch.float16, 1.5)], ids=str)
def test_focal_loss_equals_mmdets(run, options):
    run(checks.sums_focal_loss_as_mmdet, *options)


def test_roi_align_without_margin_reads_convolution_patches(run):
    run(checks.reads_zero_padded_patches)


def test_roi_align_of_nan_and_infinite_boxes_stays_in_bounds(run):
    run(checks.survives_diverged_boxes)


def test_the_first_use_checks_pass(run):
    run(checks.passes_first_use_checks)


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 100, 120])
def test_every_kernel_compiles_without_spilling(capability, monkeypatch):
    from swin_det.ops.triton import boxes, focal_loss, roi_align
    from tests.ops.triton.binaries import compile_launches, get_resource_usage

    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    priors, indices = torch.zeros(2, 2000, 4), torch.zeros(2000, dtype=torch.int64)
    runs = torch.zeros(9, 4, dtype=torch.int32)
    features = torch.zeros(2, 256, 4, 4, dtype=torch.bfloat16, requires_grad=True)
    with compile_launches(capability) as binaries:
        boxes.launch_assignment(priors, priors[..., 0] > 0, priors, indices, (0.7, 0.3, 0.3))
        boxes.launch_nms(priors, priors[..., 0], 0.7, None)
        roi_align.launch_mask_targets(runs, runs[0], priors[0], indices, priors[0], (28, 28))
        arguments = torch.zeros(3, 5), indices, (0.25,), (7, 7), 0, 1.0
        roi_align.FlatPyramid([features]).roi_align(*arguments).sum().backward()
        logits = features.flatten()[:160].view(2, 80)
        focal_loss.FocalLoss.apply(logits, indices, priors[0, :, 0], 0.25, 2.0).backward()
    assert len(binaries) == 9
    for binary in binaries:
        usage = get_resource_usage(binary)
        assert usage["STACK"] == usage["LOCAL"] == 0, binary.name
        assert binary.metadata.shared <= 48 * 1024
