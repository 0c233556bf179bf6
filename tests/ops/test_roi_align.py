import pytest
import torch
import torchvision.ops
from hypothesis import given
from hypothesis import strategies as st

from swin_det.ops.roi_align import FeaturePyramid

SCALES = (1 / 4, 1 / 8)
corner, extent = (
    st.integers(-200, 500).map(lambda n: n / 4),
    st.integers(0, 500).map(lambda n: n / 4),
)
boxes_on_levels = st.lists(
    st.tuples(st.integers(0, 1), corner, corner, extent, extent, st.integers(0, 1)), max_size=12
)


def create_maps(dtype=torch.float64):
    torch.manual_seed(0)
    return [
        torch.randn(2, 3, int(80 * s), int(104 * s), dtype=dtype, requires_grad=True)
        for s in SCALES
    ]


def pyramid_roi_align(maps, scales, rois, levels, size, ratio):
    return FeaturePyramid(maps).roi_align(rois, levels, scales, size, ratio)


def align_with_torchvision(maps, scales, rois, levels, size, ratio):
    pooled = [
        torchvision.ops.roi_align(m, rois, size, s, ratio, aligned=True)
        for m, s in zip(maps, scales, strict=True)
    ]
    return torch.stack(pooled)[levels, torch.arange(len(rois))]


@given(boxes_on_levels, st.sampled_from([(7, 7), (2, 5)]), st.integers(0, 2))
def test_any_box_matches_torchvision_forward_and_backward(boxes, size, ratio):
    table = torch.tensor(boxes, dtype=torch.float64).view(-1, 6)
    table[:, 3:5] += table[:, 1:3]
    maps, results = create_maps(), []
    for align in (pyramid_roi_align, align_with_torchvision):
        pooled = align(maps, SCALES, table[:, :5], table[:, 5].long(), size, ratio)
        results.append((pooled, *torch.autograd.grad(pooled.sin().sum(), maps)))
    torch.testing.assert_close(*results)


def test_bfloat16_maps_do_not_round_the_boxes():
    maps = [m.detach().bfloat16() for m in create_maps()]
    arguments = SCALES, torch.tensor([[1, 70.3, 40.2, 99.9, 77.7]]), torch.tensor([0]), (7, 7), 0
    with torch.autocast("cpu"):
        pooled = pyramid_roi_align(maps, *arguments)
    torch.testing.assert_close(
        pooled, align_with_torchvision([m.float() for m in maps], *arguments)
    )


@pytest.mark.parametrize("count", [0, 1, 5])
def test_an_exported_graph_serves_any_number_of_rois(count):
    class Pool(torch.nn.Module):
        def forward(self, maps, rois):
            return pyramid_roi_align(maps, SCALES, rois, (rois[:, 3] > 50).long(), (7, 7), 0)

    def rois(count):
        return torch.tensor([[0, 5, 6, 30.0 + 10 * i, 44] for i in range(count)]).view(-1, 5)

    maps = [m.detach() for m in create_maps(torch.float32)]
    shapes = [None, None], {0: torch.export.Dim.DYNAMIC}
    graph = torch.export.export(Pool(), (maps, rois(4)), dynamic_shapes=shapes).module()
    torch.testing.assert_close(graph(maps, rois(count)), Pool()(maps, rois(count)))
