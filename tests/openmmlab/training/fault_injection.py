"""Hooks that inject one fault, or record state, inside a real run."""

import multiprocessing
import os
import random
import resource
import signal
import time
from pathlib import Path

import numpy as np
import torch
from mmengine.hooks import Hook


class FaultInjectionHook(Hook):
    def __init__(self, action, step, rank):
        self.action, self.step, self.rank = action, step, rank

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if self.step in (runner.iter + 1, "all") and self.rank in (runner.rank, "all"):
            getattr(self, self.action)(runner, data_batch)

    def before_val_iter(self, runner, batch_idx, data_batch=None):
        if self.step == "validation":
            getattr(self, self.action)(runner, data_batch)

    def send_sigterm(self, runner, batch):
        """As a scheduler does: every process of the job, from outside it."""
        self._signal_group(signal.SIGTERM)

    def raise_sigterm(self, runner, batch):
        signal.raise_signal(signal.SIGTERM)

    def send_sigint(self, runner, batch):
        self._signal_group(signal.SIGINT)

    def send_sighup(self, runner, batch):
        self._signal_group(signal.SIGHUP)

    def close_stdout_pipe(self, runner, batch):
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)

    def _signal_group(self, number):
        if (sender := os.fork()) == 0:
            os.killpg(0, number)
            os._exit(0)
        os.waitpid(sender, 0)

    def send_sigkill(self, runner, batch):
        os.kill(os.getpid(), signal.SIGKILL)

    def kill_workers(self, runner, batch):
        for worker in multiprocessing.active_children():
            worker.kill()

    def pause(self, runner, batch):
        Path("paused").touch()
        while Path("paused").exists():
            time.sleep(0.01)

    def inject_nan_loss(self, runner, batch):
        Path("batch.txt").write_text("\n".join(s.img_path for s in batch["data_samples"]))
        runner.detector.rpn_head.rpn_cls.bias.data.fill_(float("nan"))

    def inject_inf_gradient(self, runner, batch):
        runner.detector.rpn_head.rpn_cls.bias.register_hook(lambda gradient: gradient * torch.inf)

    def add_forward_hook(self, runner, batch):
        runner.detector.neck.register_forward_hook(lambda *_: None)

    def fill_disk(self, runner, batch):
        """No file can grow past a size that logs stay under and checkpoints do not."""
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    def exhaust_memory(self, runner, batch):
        torch.empty(2**58)

    def corrupt_image(self, runner, batch):
        Path("data/images/train_3.png").write_bytes(b"no longer a image")

    def record_memory(self, runner, batch):
        with open("memory.txt", "a") as file:
            print(Path("/proc/self/statm").read_text().split()[1], file=file)

    def record_images(self, runner, batch):
        with open("batches.txt", "a") as file:
            print(*(Path(sample.img_path).name for sample in batch["data_samples"]), file=file)

    def record_step(self, runner, batch):
        """Everything that one process needs to repeat this rank's step, and its gradients."""
        weights = {name: value.clone() for name, value in runner.detector.state_dict().items()}
        rng_states = (random.getstate(), np.random.get_state(), torch.get_rng_state())
        torch.save((weights, batch, rng_states), f"step{runner.iter}_rank{runner.rank}.pt")
        path = f"gradients{runner.iter}_rank{runner.rank}.pt"

        def record_gradients(*unused):
            torch.save({name: p.grad for name, p in runner.detector.named_parameters()}, path)
            handle.remove()

        handle = runner.optim_wrapper.optimizer.register_step_pre_hook(record_gradients)


class RemoveFilesHook(Hook):
    def __init__(self, paths):
        self.paths = paths

    def before_run(self, runner):
        for path in self.paths:
            os.remove(path)
