"""Whole detectors against their build_with_stock_twin made of MMDetection's parts."""

import copy
import statistics

import pytest
import torch
from mmengine.model import revert_sync_batchnorm

from swin_det.ops import padded_rows
from swin_det.structures.masks import RLEMasks
from tests.openmmlab.models.helpers import (
    CASCADE,
    DETECTORS,
    MASK_RCNN,
    build_with_stock_twin,
    compute_step_errors,
    create_batch,
    train_step,
    with_compact_masks,
)

VARIANTS = {
    "crowds are ignored": dict(
        train_cfg__rpn__assigner__ignore_iof_thr=0.5, train_cfg__rcnn__assigner__ignore_iof_thr=0.5
    ),
    "weights and limits": dict(
        train_cfg__rpn__pos_weight=2,
        train_cfg__rcnn__pos_weight=3,
        train_cfg__rcnn__sampler__neg_pos_ub=2,
        roi_head__bbox_head__reg_class_agnostic=True,
        roi_head__bbox_head__bbox_coder__clip_border=False,
        roi_head__mask_head__loss_mask__loss_weight=0.5,
        rpn_head__loss_bbox=dict(type="GIoULoss", loss_weight=2),
        rpn_head__reg_decoded_bbox=True,
        test_cfg__rpn__min_bbox_size=9,
        test_cfg__rcnn__nms__class_agnostic=True,
    ),
    "other RPN losses": dict(
        rpn_head__loss_cls=dict(type="FocalLoss"),
        rpn_head__loss_bbox=dict(type="GIoULoss"),
        rpn_head__reg_decoded_bbox=True,
    ),
    "other samplers": dict(
        train_cfg__rpn__sampler=dict(type="PseudoSampler"),
        train_cfg__rcnn__sampler=dict(type="OHEMSampler"),
    ),
    "other coder, softmax": dict(
        rpn_head__bbox_coder=dict(type="LegacyDeltaXYWHBBoxCoder"),
        rpn_head__loss_cls__use_sigmoid=False,
        train_cfg__rpn__pos_weight=2,
    ),
    "other layers": dict(
        rpn_head__num_convs=2,
        roi_head__bbox_roi_extractor__roi_layer__aligned=False,
        roi_head__mask_roi_extractor__roi_layer__sampling_ratio=2,
        roi_head__mask_head__upsample_cfg=dict(type="bilinear", scale_factor=2),
    ),
    "other necks": dict(neck__upsample_cfg=dict(mode="bilinear"), neck__act_cfg=dict(type="ReLU")),
    "one mask for all classes": dict(roi_head__mask_head__class_agnostic=True),
    "soft masks": dict(train_cfg__rcnn__soft_mask_target=True, test_cfg__rcnn__mask_thr_binary=-1),
    "stock neck": dict(neck__type="FPN", neck__conv_cfg=None),
    "stock mask head": dict(roi_head__mask_head__type="FCNMaskHead"),
    "stock RoI head": dict(roi_head__type="StandardRoIHead"),
}


def assert_same_training(*arguments, **options):
    """In float64, where no ReLU's input is near enough to zero for rounding to switch it."""
    errors = compute_step_errors(*arguments, **options)
    assert {key: error for key, error in errors.items() if not error < 1e-6} == {}


@torch.no_grad()
def assert_same_detections(ours, stock, rescale=True):
    images, samples = create_batch(0, 0)
    images = images.to(next(ours.parameters()))
    results = [m.eval().predict(images, copy.deepcopy(samples), rescale) for m in (ours, stock)]
    for actual, expected in zip(
        *([sample.pred_instances for sample in r] for r in results), strict=True
    ):
        assert len(expected) > 10
        assert torch.equal(actual.labels, expected.labels)
        torch.testing.assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
        torch.testing.assert_close(actual.bboxes, expected.bboxes, atol=5e-3, rtol=0)
        if "masks" in expected:
            assert expected.masks.any()
            assert (actual.masks.shape, actual.masks.dtype) == (
                expected.masks.shape,
                expected.masks.dtype,
            )
            # A pixel whose value is within rounding of the threshold may fall either way.
            levels = 1 if expected.masks.dtype == torch.bool else 255
            allowed = 1e-4 * levels * expected.masks.count_nonzero()
            assert (actual.masks != expected.masks).sum() <= allowed


@pytest.mark.parametrize(
    ("counts", "crowds"), [((5, 9), 0), ((0, 4), 0), ((0, 0), 0), ((3, 6), 2), ((1500, 1), 0)]
)
def test_mask_rcnn_learns_what_stock_learns(counts, crowds):
    assert_same_training(*build_with_stock_twin(), *create_batch(*counts, crowds=crowds))


def test_float32_matches_to_1e_4():
    models = build_with_stock_twin()
    steps = [
        compute_step_errors(*models, *create_batch(count, 6), torch.float32)
        for count in (0, 3, 10, 40, 300)
    ]
    assert all(errors[key] < 1e-4 for errors in steps for key in errors if "loss" in key)
    # About one batch in ten has a ReLU switched by rounding, which moves these small gradients.
    assert statistics.median(max(errors.values()) for errors in steps) < 1e-4


@pytest.mark.parametrize("rescale", [True, False])
def test_mask_rcnn_detects_what_stock_detects(rescale):
    assert_same_detections(*build_with_stock_twin(), rescale)


@pytest.mark.parametrize("name", DETECTORS[1:])
def test_the_other_detectors_match(name):
    ours, stock = map(revert_sync_batchnorm, build_with_stock_twin(name))
    assert_same_detections(ours, stock)
    assert_same_training(ours, stock, *create_batch(7, 0))


@pytest.mark.parametrize("name", DETECTORS)
@pytest.mark.parametrize("counts", [(0, 0), (3, 1500)], ids=str)
def test_padding_rows_change_no_loss_gradient_or_batch_norm_statistic(name, counts, monkeypatch):
    """As on a GPU. With so few proposals, every list of RoIs and detections has padding."""
    monkeypatch.setattr(padded_rows, "should_drop_padding", lambda _: False)
    few = dict(train_cfg__rpn_proposal__nms_pre=9, test_cfg__rpn__nms_pre=5)
    ours, stock = map(
        revert_sync_batchnorm, build_with_stock_twin(name, **({} if "retina" in name else few))
    )
    assert_same_detections(ours, stock)
    assert_same_training(ours, stock, *create_batch(*counts, crowds=2))
    torch.testing.assert_close(dict(ours.named_buffers()), dict(stock.named_buffers()))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("name", DETECTORS)
def test_the_kernels_give_stocks_losses_gradients_and_detections(name):
    ours, stock = (revert_sync_batchnorm(model).cuda() for model in build_with_stock_twin(name))
    assert_same_detections(ours, stock)
    for counts in [(0, 0), (7, 2), (1500, 1)]:
        images, samples = create_batch(*counts, crowds=2)
        errors = compute_step_errors(ours, stock, images.cuda(), samples, torch.float32)
        # A mask target of exactly one half may round either way.
        assert all(
            error < (5e-3 if "mask" in key else 1e-4)
            for key, error in errors.items()
            if "loss_" in key
        )
        assert statistics.median(errors.values()) < 5e-3


def test_an_image_smaller_than_every_allowed_anchor_is_refused_exactly_when_stock_fails():
    ours, stock = build_with_stock_twin(train_cfg__rpn__allowed_border=0)
    maps = [torch.zeros(1, 8, 64 // stride, 64 // stride) for stride in (4, 8, 16, 32, 64)]
    outcomes = set()
    for shape in [(32, 32), (33, 33), (24, 47), (23, 47), (24, 46), (60, 20), (47, 24)]:
        (sample,) = create_batch(0)[1]
        sample.set_metainfo(dict(img_shape=shape, pad_shape=(64, 64)))
        try:
            stock.rpn_head.loss(maps, [sample])
        except ValueError:
            outcomes.add("refused")
            with pytest.raises(ValueError, match="no valid anchor"):
                ours.rpn_head.loss_and_predict(maps, [sample])
        else:
            outcomes.add("accepted")
            assert ours.rpn_head.loss_and_predict(maps, [sample])[0]["loss_rpn_cls"] > 0
    assert outcomes == {"refused", "accepted"}


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_other_options_match_too(changes):
    ours, stock = build_with_stock_twin(**changes)
    assert_same_detections(ours, stock)
    assert_same_training(ours, stock, *create_batch(7, 2, crowds=2))


def test_stock_bitmaps_give_the_same_step():
    ours, stock = build_with_stock_twin()
    assert_same_training(ours, stock, *create_batch(4, 4), compact=False)


@pytest.mark.parametrize("name", [MASK_RCNN, CASCADE])
def test_no_step_makes_image_sized_masks_or_all_classes(name, monkeypatch):
    ours = revert_sync_batchnorm(build_with_stock_twin(name)[0])
    images, samples = create_batch(5, 5)
    monkeypatch.delattr(RLEMasks, "to_dense")
    channels = []
    for module in ours.modules():
        if hasattr(module, "conv_logits"):
            module.register_forward_hook(lambda _, __, logits: channels.append(logits.shape[1]))
            module.conv_logits.register_forward_hook(lambda *_: pytest.fail("all classes ran"))
    train_step(ours, images, with_compact_masks(samples))
    with torch.no_grad():
        found = ours.eval().predict(images, samples)[0].pred_instances
    assert len(found[found.scores > 0].cpu().masks.to_rles()) == len(found) > 0
    assert set(channels) == {1}


def test_an_instance_without_segmentation_adds_nothing_to_the_mask_loss():
    ours, _ = build_with_stock_twin()
    images, samples = create_batch(3, 4)

    def mask_loss(annotated, blank_first):
        changed = with_compact_masks(samples)
        for masks in (sample.gt_instances.masks for sample in changed):
            masks.annotated[:] = annotated[: len(masks)]
            masks.masks[0] *= not blank_first
        return train_step(ours, images, changed)["loss_mask"]

    assert (
        mask_loss([False, True, True, True], True)
        == mask_loss([False, True, True, True], False)
        > 0
    )
    assert mask_loss([True] * 4, True) != mask_loss([True] * 4, False)
    assert mask_loss([False] * 4, False) == 0


def test_autocast_reaches_every_parameter_and_leaves_boxes_in_float32():
    ours, _ = build_with_stock_twin()
    images, samples = create_batch(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        losses = ours.train().loss(images, with_compact_masks(samples))
        proposals = ours.rpn_head.predict(ours.extract_feat(images), samples)
        with torch.no_grad():
            found = ours.eval().predict(images, samples)[0].pred_instances
    ours.parse_losses(losses)[0].backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in ours.parameters())
    assert proposals[0].bboxes.dtype == found.bboxes.dtype == found.scores.dtype == torch.float32
    assert found.masks.any()


def test_a_diverged_model_reports_a_nan_loss_and_still_predicts():
    ours, _ = build_with_stock_twin()
    with torch.no_grad():
        ours.neck.lateral_convs[3].conv.bias.fill_(torch.nan)
    images, samples = create_batch(3, 4)
    assert train_step(ours, images, samples)["loss_rpn_cls"].isnan().any()
    assert len(ours.eval().predict(images, samples)[0].pred_instances) == 0
