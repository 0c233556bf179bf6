"""Single parts, at inputs that a whole detector's test does not reach."""

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import ConfigDict

from tests.openmmlab.models.helpers import HEIGHT, WIDTH, build_with_stock_twin, create_batch
from tests.reference import randomize_parameters
from tools.benchmarks.stock import replace_types


def build_both_parts(**config):
    return [
        randomize_parameters(MODELS.build(ConfigDict(c))) for c in (config, replace_types(config))
    ]


@pytest.mark.parametrize("sizes", [(8, 4, 2, 1), (24, 12, 6, 3), (13, 7, 4, 2)])
@pytest.mark.parametrize("levels", [dict(num_outs=6), dict(num_outs=2, start_level=1, end_level=2)])
def test_the_neck_matches_at_any_size_and_choice_of_levels(sizes, levels):
    necks = build_both_parts(
        type="SwinFPN",
        in_channels=[3] * 4,
        out_channels=4,
        conv_cfg=dict(type="SwinConv2d"),
        **levels,
    )
    maps = [torch.randn(1, 3, size, size) for size in sizes]
    torch.testing.assert_close(*(neck(maps) for neck in necks), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        dict(stride=2),
        dict(dilation=2),
        dict(groups=2),
        dict(padding=0),
        dict(padding_mode="reflect"),
    ],
)
def test_other_convolutions_are_left_to_torch(options):
    layers = build_both_parts(
        **dict(type="SwinConv2d", in_channels=4, out_channels=4, kernel_size=3, padding=1) | options
    )
    x = torch.randn(1, 4, 9, 9)
    assert torch.equal(*(layer(x) for layer in layers))


@pytest.mark.parametrize("values", [1, 3, 1000, 100_000])
def test_tied_scores_give_the_same_proposals(values):
    torch.manual_seed(0)
    sizes = [(HEIGHT // stride, WIDTH // stride) for stride in (4, 8, 16, 32, 64)]
    scores = [torch.randint(values, (1, 3, *size)) / values for size in sizes]
    deltas = [torch.randn(1, 12, *size) / 5 for size in sizes]
    metas = [create_batch(0)[1][0].metainfo]
    actual, expected = (
        m.rpn_head.predict_by_feat(scores, deltas, None, metas)[0] for m in build_with_stock_twin()
    )
    assert torch.equal(actual.scores, expected.scores)
    torch.testing.assert_close(actual.bboxes, expected.bboxes)


def test_the_rpn_loss_differentiates_no_dense_convolution():
    head, (_, samples) = build_with_stock_twin()[0].rpn_head, create_batch(3)
    samples[0].gt_instances.labels.zero_()
    outputs = []
    head.register_forward_hook(lambda _, __, levels: outputs.extend(levels[0]))
    maps = [torch.randn(1, 8, -(-HEIGHT // s), -(-WIDTH // s)) for s in (4, 8, 16, 32, 64)]
    loss = head.loss_and_predict(maps, samples)[0]["loss_rpn_cls"]
    assert loss > 0 and loss.requires_grad
    assert [x.requires_grad for x in outputs] == [False] * 5
