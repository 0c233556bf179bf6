"""Building, feeding and comparing whole detectors, ours and mmdet's."""

import copy
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import swin_det  # noqa: F401
from tests.openmmlab.models.helpers import share_samples

# isort: split
import mmdet
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmengine.config import Config
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope

from tests.reference import randomize_parameters

MMDET_FILES = Path(mmdet.__file__).parent / ".mim"
NARROW = dict(embed_dims=8, depths=(2, 2, 2, 2), num_heads=(1, 1, 2, 2))


def load_mmdet_config(name):
    return Config.fromfile(str(MMDET_FILES / "configs" / name))


def build_model(model_config):
    init_default_scope("mmdet")
    return revert_sync_batchnorm(MODELS.build(copy.deepcopy(model_config)))


def build_initialized_model(config):
    """The detector as training would start it, but with a random backbone and no download."""
    torch.manual_seed(0)
    model = build_model(config.model)
    model.backbone.is_init = True
    model.init_weights()
    randomize_parameters(model.backbone)
    return model


def make_batch(height=96, width=128, samples=2, with_mask=True, **options):
    shape = (3, height, width)
    data = demo_mm_inputs(samples, shape, [3] * samples, with_mask=with_mask, **options)
    for sample in data["data_samples"]:
        del sample.ignored_instances
    return data


def compute_losses(model, data):
    """Every loss of one training batch, with the same random draws on each call."""
    torch.manual_seed(1)
    np.random.seed(1)
    inputs = model.train().data_preprocessor(copy.deepcopy(data), True)
    with torch.no_grad():
        _, log_vars = model.parse_losses(model(**inputs, mode="loss"))
    return {name: value.item() for name, value in log_vars.items()}


@contextmanager
def align_proposal_order(*models):
    """Have each two-stage model list its proposals in the order that the first to run did.

    Rounding swaps proposals of nearly equal score, and the same draws would then sample other RoIs.
    It also moves them a little, which flips pixels of the mask targets, so those that are within
    0.01 pixels of the first model's are made equal to them.
    """
    reference_boxes = []

    def propose_in_reference_order(propose, *args, **kwargs):
        rpn_losses, proposals = propose(*args, **kwargs)
        if not reference_boxes:
            reference_boxes.extend(image.bboxes.double() for image in proposals)
            return rpn_losses, proposals
        assert list(map(len, proposals)) == list(map(len, reference_boxes))
        return rpn_losses, list(map(match_proposals, reference_boxes, proposals))

    def match_proposals(boxes, instances):
        distances, order = torch.cdist(boxes, instances.bboxes.double()).min(1)
        instances = instances[order]
        instances.bboxes = torch.where(
            distances[:, None] < 0.01, boxes.to(instances.bboxes), instances.bboxes
        )
        return instances

    with ExitStack() as patches:
        for head in (model.rpn_head for model in models if hasattr(model, "rpn_head")):
            propose = partial(propose_in_reference_order, head.loss_and_predict)
            patches.enter_context(mock.patch.object(head, "loss_and_predict", propose))
        yield


def assert_same_losses(ours, stock, data, stock_data=None):
    stock.load_state_dict(ours.state_dict())
    with align_proposal_order(ours, stock), share_samples() as start_replay:
        actual = compute_losses(ours, data)
        start_replay()
        expected = compute_losses(stock, stock_data or data)
    assert expected["loss"] > 0
    assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6), (actual, expected)


def build_optimizer(model, config):
    logger = MMLogger.get_current_instance()
    logger.disabled = True  # It would log two lines for each parameter.
    try:
        return build_optim_wrapper(model, copy.deepcopy(config.optim_wrapper))
    finally:
        logger.disabled = False


def get_parameter_settings(model, config):
    """Each trained parameter's optimizer class, lr, weight decay and momentum, by name."""
    optimizer = build_optimizer(model, config).optimizer
    names = {parameter: name for name, parameter in model.named_parameters()}
    keys = ("lr", "weight_decay", "betas", "eps", "momentum")
    return {
        names[parameter]: {"type": type(optimizer), **{key: group.get(key) for key in keys}}
        for group in optimizer.param_groups
        for parameter in group["params"]
    }


def assert_trains_and_predicts(model, config, data):
    weight = model.backbone.patch_embed.projection.weight
    before = weight.detach().clone()
    logged = model.train().train_step(copy.deepcopy(data), build_optimizer(model, config))
    assert all(value.isfinite() for value in logged.values())
    assert not torch.equal(weight, before)
    with torch.no_grad():
        predictions = model.eval().test_step(copy.deepcopy(data))
    assert len(predictions) == len(data["inputs"])
    for prediction in predictions:
        if "pred_panoptic_seg" in prediction:  # Random weights may find only stuff.
            assert prediction.pred_panoptic_seg.shape == tuple(prediction.ori_shape)
            continue
        assert len(prediction.pred_instances) > 0
        assert prediction.pred_instances.bboxes.isfinite().all()
    return predictions


def run_python(*arguments, **options):
    """Run a fresh interpreter, which must succeed, and return what it printed."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout
