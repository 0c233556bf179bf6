import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask

from swin_det.ops.mask_pasting import paste_masks

HEIGHT, WIDTH = 50, 70
corner, extent = (
    st.integers(-20, 120).map(lambda n: n * 0.371),
    st.integers(0, 200).map(lambda n: n * 0.413),
)


@given(
    st.lists(st.tuples(corner, corner, extent, extent), min_size=1, max_size=5),
    st.sampled_from([0.1, 0.5, 0.8]),
)
@example(
    [(10.2, 10.2, 0, 20), (10.2, 10.2, 20, 0), (70, 50, 0, 0), (0, 0, 70, 50), (3, 3, 0.1, 0.1)],
    0.3,
)
def test_pixels_are_those_of_mmdet(boxes, threshold):
    boxes = torch.tensor(boxes)
    boxes[:, 2:] = (boxes[:, 2:] + boxes[:, :2]).clamp(min=0)
    grids = torch.rand(len(boxes), 6, 8, generator=torch.Generator().manual_seed(0))
    pasted = torch.from_numpy(paste_masks(grids, boxes, HEIGHT, WIDTH, threshold).to_dense())
    for actual, grid, box in zip(pasted, grids, boxes, strict=True):
        expected = torch.zeros(HEIGHT, WIDTH)
        values, region = _do_paste_mask(grid[None, None], box[None], HEIGHT, WIDTH)
        expected[region] = values[0]
        decided = (expected - threshold).abs() > 1e-5
        assert torch.equal(actual[decided], expected[decided] >= threshold)


def test_a_huge_image_costs_only_its_boxes_widths():
    side = 100_000
    boxes = torch.tensor([[0.0, 0, side, side]])
    masks = paste_masks(torch.ones(1, 28, 28), boxes, side, side, 0.5)
    assert len(masks.runs) == side
    assert masks.areas[0] == pytest.approx(side * side, rel=1e-3)


@pytest.mark.parametrize("count", [0, 2])
def test_nothing_and_nans_give_empty_masks(count):
    grids, boxes = torch.full((count, 4, 4), np.nan), torch.tensor([[1, 1, 9, 9], [np.nan] * 4])
    assert paste_masks(grids, boxes[:count], HEIGHT, WIDTH, 0.5).areas.tolist() == [0] * count
