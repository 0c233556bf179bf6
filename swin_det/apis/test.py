"""Evaluating a checkpoint on a dataset from Python."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import torch

from swin_det.data import DatasetOptions
from swin_det.openmmlab.config.options import (
    EvalOptions,
    to_cfg_options,
    to_checkpoint_source,
    to_dataset_options,
    to_path,
)
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.training.commands import run_test
from swin_det.openmmlab.training.outputs import RunResult
from swin_det.utils.logging import log_to_console


def test(
    config: str | os.PathLike[str],
    checkpoint: str | os.PathLike[str],
    data: str | os.PathLike[str] | DatasetOptions | None = None,
    *,
    split: str | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    image_size: int | None = None,
    tta: bool = False,
    show_dir: str | os.PathLike[str] | None = None,
    show: bool = False,
    wait_time: float = 2.0,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    device: str | torch.device | None = None,
    launcher: str | None = None,
    verbose: bool = True,
) -> RunResult:
    """Evaluate a checkpoint, as `swin-det test` does.

    Args:
        config: A config file, a shipped config's name, or a loaded `mmengine.Config`.
        checkpoint: A file, a URL, a zoo name, or a work dir for its best checkpoint.
        data: A dataset directory, or `DatasetOptions` for an unusual layout.
        split: "train", "val" or "test". The default is "val", or "test" if the config's
            `test_dataloader` reads other data than its `val_dataloader`.
        work_dir: The output directory. The default is `test/` in the checkpoint's work dir.
        batch_size: The number of images on each device. The detections do not depend on it.
        image_size: The long side that images are resized to. The default is that of training.
        tta: Whether to merge each image's detections with those of its horizontal flip.
        show_dir: A directory to draw the detections into.
        show: Whether to show the detections in a window.
        wait_time: How long `show` displays each image, in seconds.
        out: A `.pkl` file for the predictions, which mmdet's analysis tools read.
        overwrite: Whether to replace outputs that were computed from other inputs.
        cfg_options: Config overrides by dotted path.
        device: "cpu" or "cuda". The default is a CUDA GPU if there is one.
        launcher: "none", "pytorch", "slurm" or "mpi". torchrun is detected.
        verbose: Whether to print the settings and the progress. Warnings are always printed.

    Returns:
        The metrics, the per-class evaluation and the paths of the outputs.

    Raises:
        SwinDetError: For invalid input, and for a failure that the user can fix.
    """
    options = EvalOptions(
        dataset=to_dataset_options(data),
        work_dir=to_path(work_dir),
        batch_size=batch_size,
        image_size=image_size,
        cfg_options=to_cfg_options(cfg_options),
        device=None if device is None else str(device),
        launcher=launcher,
        split=split,
        tta=tta,
        show=show,
        wait_time=wait_time,
        show_dir=to_path(show_dir),
        out=to_path(out),
        overwrite=overwrite,
    )
    checkpoint_source = to_checkpoint_source(checkpoint, "checkpoint")
    with log_to_console(logging.INFO if verbose else logging.WARNING):
        return run_test(LoadedConfig.load(config), checkpoint_source, options)
