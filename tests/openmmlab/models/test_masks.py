import copy
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmcv.transforms import Compose
from mmdet.datasets import transforms
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks

from swin_det.openmmlab.datasets.masks import CompactMasks, to_compact_masks
from swin_det.openmmlab.models import roi_losses
from swin_det.structures.masks import RLEMasks
from tests.openmmlab.models.helpers import (
    HEIGHT,
    WIDTH,
    build_with_stock_twin,
    create_batch,
    create_instances,
)

COMPACT = {
    "rescale": lambda masks: masks.rescale((333, 200)),
    "shrink": lambda masks: masks.rescale(0.37),
    "flip": lambda masks: masks.flip(),
    "flip both ways": lambda masks: masks.flip("diagonal"),
    "pad": lambda masks: masks.pad((HEIGHT + 5, WIDTH + 9)),
    "expand": lambda masks: masks.expand(HEIGHT + 9, WIDTH + 9, 4, 7),
    "crop": lambda masks: masks.crop(np.array([20, -5, 400, 90])),
    "select": lambda masks: masks[np.arange(len(masks))[::-1]],
    "cat": lambda masks: masks.cat([masks, masks]),
}
DENSE = {
    "pad with ones": lambda masks: masks.pad((HEIGHT + 5, WIDTH), pad_val=1),
    "bilinear": lambda masks: masks.resize((50, 60), "bilinear"),
    "translate": lambda masks: masks.translate((HEIGHT, WIDTH), 9),
    "shear": lambda masks: masks.shear((HEIGHT, WIDTH), 0.2),
    "rotate": lambda masks: masks.rotate((HEIGHT, WIDTH), 30),
}


def assert_same(actual, expected):
    assert (len(actual), actual.height, actual.width) == (
        len(expected),
        expected.height,
        expected.width,
    )
    np.testing.assert_array_equal(actual.areas, expected.areas)
    assert torch.equal(actual.get_bboxes("hbox").tensor, expected.get_bboxes("hbox").tensor)
    np.testing.assert_array_equal(actual.to_ndarray(), expected.to_ndarray())


@pytest.mark.parametrize("count", [0, 4])
@pytest.mark.parametrize("name", COMPACT | DENSE)
def test_transforms_give_bitmap_masks_pixels_and_keep_the_flags(name, count, monkeypatch):
    transform, stock = (COMPACT | DENSE)[name], create_instances(count).masks
    ours = CompactMasks(stock.masks, HEIGHT, WIDTH, annotated=np.arange(count) > 0)
    with monkeypatch.context() as patched:
        if name in COMPACT:
            patched.delattr(RLEMasks, "to_dense")
        actual = transform(ours)
    assert_same(actual, transform(stock))
    assert actual.annotated.sum() == 0.75 * len(actual)


@given(*[st.integers(1, 1400)] * 2, *[st.integers(1, 9)] * 2, st.booleans())
def test_resizing_rounds_as_opencv_does(old, new, old_other, new_other, upright):
    order = 1 if upright else -1
    pixels = np.random.default_rng(0).integers(
        2, size=(1, *(old, old_other)[::order]), dtype=np.uint8
    )
    stock = BitmapMasks(pixels, *pixels.shape[1:])
    assert_same(
        *(masks.resize((new, new_other)[::order]) for masks in (to_compact_masks(stock), stock))
    )


@pytest.mark.parametrize("binarize", [True, False])
def test_targets_are_bit_for_bit_those_of_bitmap_masks(binarize):
    truth = create_instances(20)
    boxes = torch.cat([truth.bboxes, create_instances(40, seed=1).bboxes]).numpy()
    arguments = boxes, (28, 28), np.arange(60) % 20
    actual, expected = (
        m.crop_and_resize(*arguments, binarize=binarize)
        for m in (to_compact_masks(truth.masks), truth.masks)
    )
    np.testing.assert_array_equal(actual.masks, expected.masks)


@pytest.mark.parametrize(
    "writer", [transforms.RandomErasing(3, 0.3, bbox_erased_thr=1.1), transforms.CopyPaste()]
)
def test_transforms_that_write_to_the_pixels_work(writer):
    def sample(seed, convert):
        truth = create_instances(5, seed)
        return dict(
            img=np.zeros((HEIGHT, WIDTH, 3), np.uint8),
            img_shape=(HEIGHT, WIDTH),
            gt_bboxes=HorizontalBoxes(truth.bboxes),
            gt_bboxes_labels=truth.labels.numpy(),
            gt_ignore_flags=np.zeros(5, bool),
            gt_masks=convert(truth.masks),
        )

    results = []
    for convert in (to_compact_masks, copy.copy):
        np.random.seed(0)
        pipeline = Compose([writer, transforms.RandomFlip(prob=1.0)])
        results.append(pipeline(sample(0, convert) | {"mix_results": [sample(1, convert)]}))
    assert results[1]["gt_masks"].areas.sum() != create_instances(5).masks.areas.sum()
    assert_same(*(result["gt_masks"] for result in results))


def test_bitmaps_that_are_not_binary_are_left_alone():
    soft = BitmapMasks(np.full((1, 4, 4), 0.3), 4, 4)
    assert to_compact_masks(soft) is soft


def test_max_mask_rois_limits_the_mask_head_to_a_random_subset_of_the_positives():
    batch, roi_counts, boxes = create_batch(12), [], set()
    model, _ = build_with_stock_twin(train_cfg__rcnn__max_mask_rois=3)
    with mock.patch.object(roi_losses, "run_mask_head", wraps=roi_losses.run_mask_head) as spy:
        for seed in range(12):
            torch.manual_seed(seed)
            assert model.loss(*batch)["loss_mask"] > 0
            rois = spy.call_args.args[2]
            roi_counts.append(len(rois))
            boxes.update(map(tuple, rois[:, 1:].tolist()))
    assert set(roi_counts) == {3}
    # The instances are proposals too, and a fixed prefix would hold only the first three.
    assert len(boxes & set(map(tuple, batch[1][0].gt_instances.bboxes.tolist()))) > 6
