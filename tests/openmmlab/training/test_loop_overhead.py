"""The training loop around the model: merged optimizer groups, deferred reads and prefetching."""

import copy
import os

import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement
from torch.utils._python_dispatch import TorchDispatchMode

from swin_det.openmmlab.training import SwinRunner, hooks
from swin_det.openmmlab.training.failures import TrainingError
from tests.openmmlab.training.helpers import load_checkpoint


class LinearModel(BaseModel):
    def __init__(self, nan_index=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = (
            torch.nn.Linear(1, 4),
            torch.nn.LayerNorm(4),
            torch.nn.Linear(4, 1),
        )
        self.nan_index = nan_index

    def forward(self, inputs, data_samples, mode):
        loss = self.last(self.norm(self.first(torch.stack(inputs)))).square().mean()
        is_broken = data_samples[0].img_path == f"{self.nan_index}.png"
        return dict(loss_a=loss * torch.nan if is_broken else loss, loss_b=loss / 2)


class IndexDataset(torch.utils.data.Dataset):
    def __init__(self, length):
        self.metainfo, self.length, self.version = dict(classes=("a",)), length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        metainfo = dict(img_path=f"{index}.png", pid=os.getpid(), version=self.version)
        return dict(
            inputs=torch.tensor([index / 10]), data_samples=BaseDataElement(metainfo=metainfo)
        )


def build_config(work_dir, length=40, epochs=1, model=None, loader=None, wrapper=None, **settings):
    keys = dict(norm=dict(decay_mult=0.0), last=dict(lr_mult=0.1))
    config = dict(
        work_dir=str(work_dir),
        model=dict(type=LinearModel, **(model or {})),
        train_dataloader=dict(
            dataset=dict(type=IndexDataset, length=length),
            sampler=dict(type="DefaultSampler", shuffle=False),
            **dict(batch_size=1, num_workers=0) | (loader or {}),
        ),
        train_cfg=dict(by_epoch=True, max_epochs=epochs),
        optim_wrapper=dict(
            optimizer=dict(type="AdamW", lr=0.1, weight_decay=0.1, fused=True),
            paramwise_cfg=dict(custom_keys=keys),
            **(wrapper or {}),
        ),
        param_scheduler=[
            dict(type="CosineAnnealingLR", by_epoch=False, T_max=50, eta_min_ratio=0.1)
        ],
        default_hooks=dict(
            logger=dict(type="LoggerHook", interval=20),
            checkpoint=dict(type="SwinCheckpointHook", interval=1),
        ),
        default_scope="mmdet",
        log_level="ERROR",
        randomness=dict(seed=0),
    )
    return Config(config | settings)


@pytest.fixture(autouse=True)
def disable_flush_timer(monkeypatch):
    monkeypatch.setattr(hooks, "MAX_FLUSH_DELAY_SECONDS", 1e9)
    monkeypatch.setattr(Runner, "_log_env", lambda runner, env_cfg: None)


def test_merged_groups_train_and_log_as_mmengine_does(tmp_path):
    config = build_config(tmp_path, wrapper=dict(clip_grad=dict(max_norm=1e6)))
    runner = SwinRunner.from_cfg(config)
    runner.train()
    stock_config = copy.deepcopy(config).to_dict() | dict(experiment_name="stock")
    stock_config["default_hooks"]["checkpoint"] = None
    stock = Runner(**stock_config)
    stock.train()

    assert [len(r.optim_wrapper.optimizer.param_groups) for r in (runner, stock)] == [3, 6]
    torch.testing.assert_close(runner.model.state_dict(), stock.model.state_dict(), rtol=0, atol=0)
    for key in ("loss", "loss_a", "loss_b", "grad_norm", "lr", "base_lr"):
        actual, expected = (
            r.message_hub.get_scalar(f"train/{key}").data[0] for r in (runner, stock)
        )
        assert actual == pytest.approx(expected, rel=1e-6)
    saved, expected = load_checkpoint(tmp_path / "epoch_1.pth"), stock.optim_wrapper.state_dict()
    assert saved["optimizer"]["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(saved["optimizer"]["state"], expected["state"], rtol=0, atol=0)
    assert saved["param_schedulers"] == [stock.param_schedulers[0].state_dict()]


def test_tensors_are_read_only_at_the_log_interval(tmp_path, monkeypatch):
    runner = SwinRunner.from_cfg(build_config(tmp_path, wrapper=dict(clip_grad=dict(max_norm=1))))
    read_steps, output_types = set(), set()

    class ReadRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if (
                function is torch.ops.aten._local_scalar_dense.default
                and args[0].is_floating_point()
            ):
                read_steps.add(runner.message_hub.get_info("iter"))
            return function(*args, **(kwargs or {}))

    def record_tolist(tensor, tolist=torch.Tensor.tolist):
        if tensor.is_floating_point():
            read_steps.add(runner.message_hub.get_info("iter"))
        return tolist(tensor)

    class OutputRecorder(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            output_types.update(map(type, outputs.values()))

    runner.register_hook(OutputRecorder())
    monkeypatch.setattr(torch.Tensor, "tolist", record_tolist)
    with ReadRecorder():
        runner.train()
    assert read_steps - {None} == {0, 19, 39}
    assert output_types == {torch.Tensor}


def test_a_late_read_names_the_first_non_finite_step_and_saves_nothing(tmp_path):
    config = build_config(tmp_path, model=dict(nan_index=6))
    config.default_hooks.checkpoint.update(by_epoch=False, interval=5)
    with pytest.raises(TrainingError, match=r"step 7 \(loss, loss_a\), on 6.png"):
        SwinRunner.from_cfg(config).train()
    assert [path.name for path in tmp_path.glob("*.pth")] == ["iter_5.pth"]


def test_workers_prefetch_across_epochs_and_restart_when_a_hook_asks(tmp_path):
    config = build_config(tmp_path, length=3, epochs=4, loader=dict(num_workers=1))
    runner, samples, queued_counts = SwinRunner.from_cfg(config), [], []

    class SwitchHook(Hook):
        def before_train_epoch(self, runner):
            loader = runner.train_dataloader
            if runner.epoch == 1:
                queued_counts.append(loader._iterator._send_idx - loader._iterator._rcvd_idx)
            if runner.epoch == 2:  # As mmdet's PipelineSwitchHook does.
                loader.dataset.version, loader._iterator = 1, None

        def before_train_iter(self, runner, batch_idx, data_batch=None):
            samples.extend(data_batch["data_samples"])

    runner.register_hook(SwitchHook())
    runner.train()
    assert queued_counts == [2]
    assert [sample.img_path for sample in samples] == ["0.png", "1.png", "2.png"] * 4
    assert [sample.version for sample in samples] == [0] * 6 + [1] * 6
    assert len({sample.pid for sample in samples}) == 2


@pytest.mark.parametrize(
    ("saved_wrapper", "wrapper"),
    [("float16", None), (None, "float16"), ("float16", "bfloat16")],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_pending_gradients_are_converted_to_the_new_loss_scale(tmp_path, saved_wrapper, wrapper):
    def build_runner(dtype, **settings):
        amp = dict(type="SwinAmpOptimWrapper", dtype=dtype, loss_scale=64.0) if dtype else {}
        config = build_config(tmp_path, 3, 2, wrapper=dict(amp, accumulative_counts=2), **settings)
        return SwinRunner.from_cfg(config)

    build_runner(saved_wrapper).train()
    saved = load_checkpoint(tmp_path / "epoch_1.pth")["gradients"]["last.bias"]
    runner = build_runner(wrapper, resume=True, load_from=str(tmp_path / "epoch_1.pth"))
    runner.train_loop.run = lambda: None
    runner.train()
    scales = {None: 1, "bfloat16": 1, "float16": 64}
    assert saved.item() != 0
    assert runner.model.last.bias.grad / scales[wrapper] == saved / scales[saved_wrapper]
