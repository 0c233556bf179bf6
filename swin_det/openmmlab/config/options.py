"""The typed inputs of config resolution: user options, hardware and dataset statistics."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swin_det.data import DatasetOptions, PixelFormat
from swin_det.errors import ConfigError, format_suggestion

DEVICES = ("cpu", "cuda")
LAUNCHERS = ("none", "pytorch", "slurm", "mpi")
SPLITS = ("train", "val", "test")
MAX_SEED = 2**31 - 1


@dataclass(frozen=True)
class RunOptions:
    """The options that `train` and `test` share. None leaves the value to the config."""

    dataset: DatasetOptions = field(default_factory=DatasetOptions)
    work_dir: Path | None = None
    batch_size: int | None = None
    image_size: int | None = None
    cfg_options: Mapping[str, Any] = field(default_factory=dict)
    device: str | None = None
    launcher: str | None = None

    def __post_init__(self) -> None:
        for name in ("batch_size", "image_size", "epochs", "accumulate"):
            value = getattr(self, name, None)
            if value is not None and (type(value) is not int or value < 1):
                raise ConfigError(f"{name} must be a positive integer, not {value!r}.")
        seed = getattr(self, "seed", None)
        if seed is not None and (type(seed) is not int or not 0 <= seed <= MAX_SEED):
            raise ConfigError(f"seed must be an integer from 0 to {MAX_SEED}, not {seed!r}.")
        for name, choices in dict(device=DEVICES, launcher=LAUNCHERS, split=SPLITS).items():
            value = getattr(self, name, None)
            if value is not None and value not in choices:
                raise ConfigError(
                    f"Unknown {name} {value!r}. {format_suggestion(str(value), choices)}"
                )


def to_dataset_options(data: str | os.PathLike[str] | DatasetOptions | None) -> DatasetOptions:
    """Accept a dataset directory in place of full `DatasetOptions`."""
    return data if isinstance(data, DatasetOptions) else DatasetOptions(data=to_path(data))


def to_path(path: str | os.PathLike[str] | None) -> Path | None:
    """Convert an optional path argument."""
    return None if path is None else Path(path).expanduser()


def to_cfg_options(cfg_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Validate and copy the `cfg_options` argument."""
    options = {} if cfg_options is None else cfg_options
    if not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
        raise ConfigError(
            "cfg_options must be a dict of values by dotted path, such as "
            f'{{"model.backbone.with_cp": True}}, not {cfg_options!r}.'
        )
    return dict(options)


def to_checkpoint_source(source: str | os.PathLike[str], argument_name: str) -> str:
    """Validate a checkpoint argument. It stays a string, since it may be a URL or a zoo name."""
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"{argument_name} must be a path, a URL or a name in `swin-det models`, not of type "
            f"{type(source).__name__}. For the result of a run, pass its work_dir or checkpoint."
        )
    return os.fspath(source)


@dataclass(frozen=True)
class TrainOptions(RunOptions):
    """The arguments of `swin_det.train`."""

    epochs: int | None = None
    accumulate: int | None = None
    seed: int | None = None
    load_from: str | None = None
    resume: bool | str = False
    amp: bool | None = None
    auto_scale_lr: bool | None = None


@dataclass(frozen=True)
class EvalOptions(RunOptions):
    """The arguments of `swin_det.test`."""

    split: str | None = None
    tta: bool = False
    show: bool = False
    wait_time: float = 2.0
    show_dir: Path | None = None
    out: Path | None = None
    overwrite: bool = False


@dataclass(frozen=True)
class HardwareInfo:
    """The resources of each rank."""

    device: str = "cpu"
    world_size: int = 1
    core_count: int = 1
    gpu_memory_gib: float = 0.0
    amp_dtype: str | None = None  # The 16-bit type that the device runs natively, if any.


@dataclass(frozen=True)
class DatasetSummary:
    """Annotation statistics. A third-party dataset class supplies only `sample_count`."""

    sample_count: int = 0  # In one training epoch, after filters and repeats.
    classes: tuple[str, ...] = ()
    used_classes: tuple[str, ...] = ()  # The classes that have instances.
    has_masks: bool = True
    annotated: bool = True
    max_instances: int = 0  # In one image.
    detection_limit: int = 100
    long_side: int = 1333  # Of the median image.
    small_object_ratio: float = 1.0  # First decile of box side / image long side.
    pixel_format: PixelFormat | None = None
    # By stage: the dataset and metric options that replace the config's.
    sources: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    metric_sources: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    excluded_images: tuple[str, ...] = ()  # Training images that duplicate validation images.
