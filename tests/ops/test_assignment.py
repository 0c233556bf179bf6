"""Sampling has the distribution of mmdet's `RandomSampler`."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.task_modules import AssignResult, RandomSampler
from mmengine.structures import InstanceData
from scipy.stats import chisquare

from swin_det.ops.assignment import sample_assignments


@given(
    st.lists(st.integers(-1, 1), min_size=1, max_size=60),
    st.sampled_from([4, 16, 100]),
    st.sampled_from([-1, 0, 2.5]),
)
def test_the_counts_are_those_of_mmdet(values, count, ratio):
    assignments = torch.tensor(values)
    result = AssignResult(1, assignments, torch.zeros(len(values)), assignments)
    gt = InstanceData(bboxes=torch.zeros(1, 4), labels=torch.zeros(1))
    priors = InstanceData(priors=torch.zeros(len(values), 4))
    expected = RandomSampler(count, 0.25, ratio, False).sample(result, priors, gt)
    indices, is_positive, is_valid = sample_assignments(assignments[None], count, count // 4, ratio)
    sampled = assignments[indices[is_valid]].tolist()
    assert sampled == [1] * len(expected.pos_inds) + [0] * len(expected.neg_inds)
    assert is_positive.sum() == len(expected.pos_inds)
    assert len(indices[is_valid].unique()) == len(sampled)


def test_every_candidate_is_equally_likely():
    torch.manual_seed(0)
    assignments = torch.tensor([1, 0, 0, -1, 2, 0] * 10)
    indices, _, is_valid = sample_assignments(assignments.expand(4000, -1), 8, 2)
    frequencies = indices[is_valid].bincount(minlength=60)
    assert not frequencies[assignments < 0].any()
    for is_candidate in (assignments > 0, assignments == 0):
        assert chisquare(frequencies[is_candidate]).pvalue > 0.01
