"""The steps that CUDA graphs capture: without the host, and with the results of the plain steps."""

import copy
import logging
import pickle

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import OptimWrapper
from torch.utils.data import DataLoader

from swin_det.openmmlab.config.load import load_config
from swin_det.openmmlab.models import packing
from swin_det.openmmlab.models.graph_steps import install_graph_steps
from swin_det.openmmlab.training import SwinAmpOptimWrapper
from swin_det.ops.backend import force_backend
from swin_det.ops.cuda_graphs import GraphCache, OperatorRecorder
from tests.openmmlab.models.helpers import (
    CASCADE,
    DETECTORS,
    MASK_RCNN,
    build_with_stock_twin,
    create_items,
)
from tests.reference import relative_error

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=on_gpu)])


def collate(items):
    return {key: [item[key] for item in copy.deepcopy(items)] for key in items[0]}


def record_on_meta(name, counts, is_training, monkeypatch):
    """Return the operators of the function that a graph would hold, for the full-size model."""
    config = load_config(name).model
    config.backbone.pretrained = None
    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", lambda *_, **__: None)
    model = MODELS.build(config).to("meta").train(is_training)
    recorders = []

    def record(cache, _, function, inputs, variant):
        tensors = type(inputs)(inputs.buffer.to("meta"), inputs.layout).unpack()
        function(*tensors)  # The first call copies constants to the device.
        with OperatorRecorder() as recorder:
            function(*tensors)
        recorders.append(recorder)
        raise StopIteration

    monkeypatch.setattr(GraphCache, "run", record)
    install_graph_steps(model)
    data = collate(create_items(*counts))
    with force_backend("triton"), torch.set_grad_enabled(is_training), pytest.raises(StopIteration):
        if is_training:
            model.train_step(data, OptimWrapper(torch.optim.SGD(model.parameters())))
        else:
            model.test_step(data)
    return recorders[0]


@pytest.mark.parametrize("is_training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("name", DETECTORS)
def test_a_step_reads_no_device_value_and_no_cpu_tensor(name, is_training, monkeypatch):
    pytest.importorskip("triton")
    recorder = record_on_meta(name, (3, 0), is_training, monkeypatch)
    assert recorder.counts["launch_kernel"] > 24
    assert recorder.host_operators == []


def test_mask_rcnn_dispatches_at_most_1300_operators_for_any_batch(monkeypatch):
    pytest.importorskip("triton")
    small, large = (
        record_on_meta(MASK_RCNN, counts, True, monkeypatch).counts.total()
        for counts in ((2, 5), (300, 0, 7, 1, 1, 1, 1, 1))
    )
    assert small == large <= 1300


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.sum().item(),
        lambda x: x.unique(),
        lambda x: x + torch.ones(3),
    ],
)
def test_the_recorder_notices_operators_that_need_the_host(function):
    with OperatorRecorder() as recorder:
        function(torch.ones(3))
    assert recorder.host_operators


def create_models(name, device, **changes):
    plain = revert_sync_batchnorm(build_with_stock_twin(name, **changes)[0]).to(device)
    graphed = copy.deepcopy(plain)
    return plain, graphed, install_graph_steps(graphed)


def train(model, batches, wrapper_type=OptimWrapper, **options):
    """Return every logged value, and each weight's change."""
    before = copy.deepcopy(model.state_dict())
    wrapper = wrapper_type(optimizer=torch.optim.SGD(model.parameters(), lr=1e-3), **options)
    wrapper.initialize_count_status(model, 0, len(batches))
    logged = []
    for seed, items in enumerate(batches):
        torch.manual_seed(seed)
        logged.append(model.train().train_step(collate(items), wrapper))
    changes = [(x - before[key]).flatten() for key, x in model.state_dict().items()]
    losses = [value for step in logged for key, value in step.items() if "loss" in key]
    return torch.stack(losses).detach(), torch.cat(changes)


@pytest.fixture
def no_instance_padding(monkeypatch):
    """Random keys are drawn for padding rows too, so equal draws need equal capacities."""
    monkeypatch.setattr(packing, "MIN_INSTANCES", 4)


@devices
@pytest.mark.usefixtures("no_instance_padding")
@pytest.mark.parametrize("name", DETECTORS)
def test_training_with_accumulation_and_clipping_equals_the_plain_step(name, device):
    # Fewer proposals than survive NMS, so that both sides draw as many random keys.
    changes = {} if "retina" in name else dict(train_cfg__rpn_proposal__max_per_img=100)
    plain, graphed, steps = create_models(
        name, device, backbone__with_cp=name == CASCADE, **changes
    )
    shapes = [(4, 2), (1, 4, 0)]
    batches = [create_items(*shapes[i % 2], seed=i) for i in range(3 if device == "cpu" else 9)]
    options = dict(accumulative_counts=2, clip_grad=dict(max_norm=1.0))
    actual, expected = (train(model, batches, **options) for model in (graphed, plain))
    assert max(map(relative_error, actual, expected)) < (1e-3 if device == "cpu" else 1e-2)
    assert steps.cache.replay_count == (0 if device == "cpu" else 6)


@devices
@pytest.mark.usefixtures("no_instance_padding")
def test_float16_loss_scaling_is_undone_before_the_update(device):
    plain, graphed, _ = create_models("retinanet_swin_t.py", device)
    batches = [create_items(4, 2, seed=i) for i in range(1 if device == "cpu" else 5)]
    options = dict(wrapper_type=SwinAmpOptimWrapper, dtype="float16", loss_scale=16.0)
    actual, expected = (train(model, batches, **options) for model in (graphed, plain))
    assert expected[1].any()
    assert max(map(relative_error, actual, expected)) < 5e-2


@devices
@pytest.mark.parametrize("name", DETECTORS)
@torch.no_grad()
def test_predictions_equal_the_plain_steps_as_weights_and_settings_change(name, device):
    plain, graphed, steps = create_models(name, device)
    for seed in range(2 if device == "cpu" else 9):
        for model in (plain, graphed):
            model.neck.lateral_convs[0].conv.weight.data.mul_(0.99)  # as EMA swaps weights
            if seed == 1:
                getattr(model, "roi_head", model).test_cfg["max_per_img"] = 7
        data = collate(create_items(0, 0, seed=seed))
        results = [model.eval().test_step(copy.deepcopy(data)) for model in (graphed, plain)]
        for actual, expected in zip(*results, strict=True):
            assert actual.metainfo == expected.metainfo
            actual, expected = actual.pred_instances, expected.pred_instances
            assert len(actual) == len(expected) > 0
            torch.testing.assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)
            if seed:
                assert len(actual) == 7
                torch.testing.assert_close(actual.bboxes, expected.bboxes, atol=1e-2, rtol=0)
            if seed and "masks" in expected:
                assert (actual.masks != expected.masks).sum() <= 1e-3 * expected.masks.sum()
    assert steps.cache.replay_count == (0 if device == "cpu" else 6)


def test_a_hook_fires_at_every_step_and_the_log_names_it_once(caplog):
    _, model, _ = create_models(MASK_RCNN, "cpu")
    batches, calls = [create_items(2, 1)] * 2, []
    train(model, batches[:1])
    model.neck.register_forward_hook(lambda *_: calls.append(1))
    with caplog.at_level(logging.WARNING, "swin_det"):
        _, changes = train(model, batches)
    assert len(calls) == 2 and changes.any()
    assert caplog.messages == ["Training runs without CUDA graphs: neck has a hook."]


def test_a_copy_of_the_model_runs_its_own_weights():
    _, model, steps = create_models(MASK_RCNN, "cpu")
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert duplicate.test_step.__self__.model is duplicate
        assert duplicate.test_step.__self__ is not steps


def test_workers_deliver_packed_batches_whose_capacity_grows():
    items = create_items(2, 300)
    packer = create_models(MASK_RCNN, "cpu")[2].get_packer()
    (batch,) = DataLoader(items, batch_size=2, collate_fn=packer, num_workers=1)
    assert all(map(torch.equal, batch["inputs"], [item["inputs"] for item in items]))
    _, _, _, _, boxes, _, counts, *_, offsets = batch["inputs"].tensors.unpack()
    assert boxes.shape == (2, 512, 4) and counts.tolist() == [2, 300]
    assert torch.equal(boxes[1, :300], batch["data_samples"][1].gt_instances.bboxes)
    assert offsets.diff().count_nonzero() == 302
