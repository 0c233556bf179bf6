import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.task_modules import MaxIoUAssigner
from mmengine.structures import InstanceData

from swin_det.openmmlab.models import SwinMaxIoUAssigner
from swin_det.ops import assignment

# So coarse a grid makes ties, duplicates and empty boxes common.
boxes = st.lists(st.tuples(*[st.integers(0, 4)] * 4), max_size=20)
options = st.fixed_dictionaries(
    dict(
        pos_iou_thr=st.sampled_from([0.5, 0.7]),
        neg_iou_thr=st.sampled_from([0.3, 0.5]),
        min_pos_iou=st.sampled_from([0, 0.3]),
        match_low_quality=st.booleans(),
    )
)


def corners(rows):
    table = torch.tensor(rows, dtype=torch.float32).view(-1, 4) * 1.1
    return torch.cat([table[:, :2], table[:, :2] + table[:, 2:]], dim=1)


@pytest.mark.parametrize("other", [{}, {"gt_max_assign_all": False}, {"neg_iou_thr": (0.1, 0.3)}])
@given(priors=boxes, truths=boxes, options=options)
def test_assignment_is_that_of_mmdet(priors, truths, options, other):
    candidates = InstanceData(priors=corners(priors))
    truth = InstanceData(bboxes=corners(truths), labels=torch.arange(len(truths)) % 3)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(assignment, "_CPU_CHUNK_SIZE", 30)
        actual, expected = (
            kind(**options | other).assign(candidates, truth)
            for kind in (SwinMaxIoUAssigner, MaxIoUAssigner)
        )
    for field in ("gt_inds", "labels", "max_overlaps"):
        assert torch.equal(getattr(actual, field), getattr(expected, field)), field
