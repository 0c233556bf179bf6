"""Training a detector from Python."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import torch

from swin_det.data import DatasetOptions
from swin_det.openmmlab.config.options import (
    TrainOptions,
    to_cfg_options,
    to_checkpoint_source,
    to_dataset_options,
    to_path,
)
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.training.commands import run_training
from swin_det.openmmlab.training.outputs import RunResult
from swin_det.utils.logging import log_to_console


def train(
    config: str | os.PathLike[str],
    data: str | os.PathLike[str] | DatasetOptions | None = None,
    *,
    work_dir: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    accumulate: int | None = None,
    amp: bool | None = None,
    auto_scale_lr: bool | None = None,
    seed: int | None = None,
    load_from: str | os.PathLike[str] | None = None,
    resume: bool | str | os.PathLike[str] = False,
    cfg_options: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    launcher: str | None = None,
    verbose: bool = True,
) -> RunResult:
    """Train a detector, as `swin-det train` does. An argument left as None follows the config.

    Args:
        config: A config file, a shipped config's name, or a loaded `mmengine.Config`.
        data: A dataset directory, or `DatasetOptions` for an unusual layout.
        work_dir: The output directory. The default is the next free `work_dirs/CONFIG[-N]`.
        epochs: The length of the run. The learning rate schedule is scaled to it.
        batch_size: The number of images on each device.
        image_size: The long side that images are resized to, in pixels.
        accumulate: The number of batches in one optimizer update.
        amp: Whether to train in mixed precision.
        auto_scale_lr: Whether to scale an explicit learning rate to the batch size too.
        seed: The random seed. The default is the config's, or else a random one.
        load_from: A detector checkpoint to start from: a file, a URL, a work dir or a zoo name.
        resume: True to continue the run in the work dir, or the checkpoint to continue from.
        cfg_options: Config overrides by dotted path, as in `{"model.backbone.with_cp": True}`.
        device: "cpu" or "cuda". The default is a CUDA GPU if there is one.
        launcher: "none", "pytorch", "slurm" or "mpi". torchrun is detected.
        verbose: Whether to print the settings and the progress. Warnings are always printed.

    Returns:
        The last validation metrics and the paths of the outputs. After SIGINT or SIGTERM the run
        is saved, and the result has the `signal_number`.

    Raises:
        SwinDetError: For invalid input, and for a failure that the user can fix.
    """
    options = TrainOptions(
        dataset=to_dataset_options(data),
        work_dir=to_path(work_dir),
        batch_size=batch_size,
        image_size=image_size,
        cfg_options=to_cfg_options(cfg_options),
        device=None if device is None else str(device),
        launcher=launcher,
        epochs=epochs,
        accumulate=accumulate,
        seed=seed,
        load_from=None if load_from is None else to_checkpoint_source(load_from, "load_from"),
        resume=resume if isinstance(resume, bool) else to_checkpoint_source(resume, "resume"),
        amp=amp,
        auto_scale_lr=auto_scale_lr,
    )
    with log_to_console(logging.INFO if verbose else logging.WARNING):
        return run_training(LoadedConfig.load(config), options)
