"""The runner on the GPU's packed batches and steps. Without a GPU, they run eagerly."""

import copy

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.optim import OptimWrapper
from mmengine.registry import DefaultScope

from swin_det.openmmlab.models.graph_steps import install_graph_steps
from swin_det.openmmlab.models.packing import PackedImages
from tests.openmmlab.training.helpers import assert_same_weights, inject_fault


def test_accumulation_clipping_and_ema_resume_bit_for_bit(project):
    project.configure("custom_hooks = [dict(type='EMAHook', momentum=0.3)]\ncuda_graphs = True")
    project.configure("optim_wrapper.update(clip_grad=dict(max_norm=1))")
    whole = project.root / "whole"
    project.train("--accumulate", 3, work_dir=whole).assert_success()
    fault = inject_fault("send_sigterm", 5, "train_dataloader.num_workers=1")
    assert project.train("--accumulate", 3, *fault).status == 143
    project.train("--resume").assert_success()
    assert_same_weights(project.work_dir / "epoch_2.pth", whole / "epoch_2.pth")


def test_a_non_finite_loss_names_its_step_and_images(project):
    result = project.train(*inject_fault("inject_nan_loss", 3, "cuda_graphs=True"))
    result.assert_error("at step 3", *(project.root / "batch.txt").read_text().splitlines())


def test_two_ranks_average_gradients_when_only_one_falls_back(project):
    project.configure("optim_wrapper.update(clip_grad=None)")  # It would rescale the gradients.
    project.configure("cuda_graphs = True")
    faults = inject_fault("record_step", "all", rank="all") + inject_fault(
        "add_forward_hook", 2, rank=1
    )
    assert [rank.status for rank in project.train_ranks("--epochs", 1, *faults)] == [0, 0]

    def load_checkpoint(name):
        return torch.load(project.root / f"{name}.pt", weights_only=False)

    def compute_gradients(step, rank):
        weights, batch, (*_, rng_state) = load_checkpoint(f"step{step}_rank{rank}")
        assert isinstance(batch["inputs"], PackedImages)
        model = copy.deepcopy(template)
        model.load_state_dict(weights)
        if (step, rank) == (1, 1):
            model.neck.register_forward_hook(lambda *_: None)
        install_graph_steps(model)
        torch.set_rng_state(rng_state)
        # The first of two accumulated steps leaves half its gradient.
        model.train_step(batch, OptimWrapper(torch.optim.SGD(model.parameters()), 2))
        return {name: p.grad for name, p in model.named_parameters()}

    with DefaultScope.overwrite_default_scope("mmdet"):
        template = MODELS.build(Config.fromfile(project.work_dir / "narrow.py").model).train()
    for step in range(2):
        first, second = compute_gradients(step, 0), compute_gradients(step, 1)
        reduced = [load_checkpoint(f"gradients{step}_rank{rank}") for rank in range(2)]
        expected = {name: first[name] + second[name] for name in first}
        torch.testing.assert_close(reduced[0], expected, rtol=1e-4, atol=1e-6)
        torch.testing.assert_close(reduced[0], reduced[1], rtol=0, atol=0)
