"""Selecting the device, opening the process group, and wrapping the model for several ranks."""

import datetime
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from mmengine import dist
from mmengine.device import get_device
from mmengine.model import MMDistributedDataParallel

from swin_det.errors import ConfigError, SwinDetError
from swin_det.openmmlab.config.options import HardwareInfo

T = TypeVar("T")

# Each launcher's command, and its variables for the rank, the world size and the local rank.
_LAUNCHERS = {
    "pytorch": ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "slurm": ("srun", "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
    "mpi": ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
}


def select_device(device: str | None) -> str:
    """Return the requested device type, or else the accelerator, or else "cpu"."""
    if device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("--device cuda: PyTorch finds no CUDA GPU. `swin-det env` shows why.")
    # mmdet's heads use float64 and operators that MPS lacks.
    return device or ("cpu" if get_device() == "mps" else get_device())


def detect_launcher() -> str:
    """Return "pytorch" in a process that torchrun started, else "none"."""
    return "pytorch" if _is_started_by("pytorch") else "none"


def _is_started_by(launcher: str) -> bool:
    return all(name in os.environ for name in _LAUNCHERS[launcher][1:3])


@contextmanager
def init_distributed(launcher: str, device: str, dist_cfg: Mapping[str, Any]) -> Iterator[None]:
    """Open the process group for the context, unless it is open or `launcher` is "none"."""
    if launcher == "none" or dist.is_distributed():
        yield
        return
    if not _is_started_by(launcher):
        raise ConfigError(
            f"--launcher {launcher} needs {_LAUNCHERS[launcher][0]} to start the command. "
            "Omit the flag to use one process."
        )
    if device in ("cpu", "cuda"):
        _init_process_group(launcher, device, dict(dist_cfg))
    else:
        dist.init_dist(launcher, **dist_cfg)
    yield
    # Skipped after an exception, when the other ranks may never arrive.
    torch.distributed.destroy_process_group()


def _init_process_group(launcher: str, device: str, options: dict[str, Any]) -> None:
    """Unlike mmengine's launchers, support CPUs and tasks that see only their own GPUs."""
    _, rank_name, size_name, local_rank_name = _LAUNCHERS[launcher]
    rank, world_size = int(os.environ[rank_name]), int(os.environ[size_name])
    backend = options.pop("backend", "nccl")
    if device == "cuda":
        local_rank = int(os.environ.get(local_rank_name, rank))
        torch.cuda.set_device(get_gpu_index(launcher, local_rank, torch.cuda.device_count()))
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
    if "MASTER_ADDR" not in os.environ:
        os.environ["MASTER_ADDR"] = _get_first_slurm_host(launcher)
    port = options.pop("port", None) or os.environ.get("MASTER_PORT", 29500)
    os.environ.update(MASTER_PORT=str(port), RANK=str(rank), WORLD_SIZE=str(world_size))
    options["timeout"] = datetime.timedelta(seconds=options.get("timeout", 1800))
    torch.distributed.init_process_group(backend if device == "cuda" else "gloo", **options)


def get_gpu_index(launcher: str, local_rank: int, gpu_count: int) -> int:
    """Return the index of a rank's GPU among the `gpu_count` that its process can see."""
    if local_rank >= gpu_count and launcher == "pytorch":
        raise ConfigError(
            f"Local rank {local_rank} has no GPU: this node has {gpu_count}. "
            "Lower --nproc-per-node, or pass --device cpu."
        )
    # Under Slurm's --gpus-per-task, each task sees only its own GPUs.
    return local_rank % gpu_count


def _get_first_slurm_host(launcher: str) -> str:
    try:
        if launcher == "slurm":
            command = ["scontrol", "show", "hostname", os.environ["SLURM_NODELIST"]]
            return subprocess.check_output(command, text=True).split()[0]
    except (KeyError, OSError, subprocess.CalledProcessError):
        pass
    raise ConfigError("Set MASTER_ADDR to the first node's address, so that the ranks can connect.")


def detect_hardware(device: str) -> HardwareInfo:
    """Return rank 0's resources on every rank, so that all resolve the same config."""
    return run_on_rank_zero(lambda: _detect_local_hardware(device))


def _detect_local_hardware(device: str) -> HardwareInfo:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    core_count = max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    memory_gib, amp_dtype = 0.0, None
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        memory_gib = gpu.total_memory / 2**30
        amp_dtype = "bfloat16" if gpu.major >= 8 else "float16"
    elif device == "cpu":
        features = torch.cpu.get_capabilities()
        if any(features.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16")):
            amp_dtype = "bfloat16"
    return HardwareInfo(device, dist.get_world_size(), core_count, memory_gib, amp_dtype)


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Call `function` on rank 0. Every rank returns its result, or raises its `SwinDetError`."""
    result: list[Any] = [None]
    if dist.is_main_process():
        try:
            result = [function()]
        except SwinDetError as error:
            result = [error]
    dist.broadcast_object_list(result)
    if isinstance(result[0], SwinDetError):
        raise result[0]
    return result[0]


def all_reduce_max(*values: float) -> list[float]:
    """Return the maximum of each value over the ranks. With NCCL, this waits for the GPU."""
    if dist.get_world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float32)
    dist.all_reduce(tensor, "max")
    return tensor.tolist()


class _ZeroLoss(torch.autograd.Function):
    """A zero that adds its inputs to the autograd graph and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.input_count = len(parameters)
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[None, ...]:
        return (None,) * ctx.input_count


class SwinDataParallel(MMDistributedDataParallel):
    """DDP that allows unused parameters without searching the graph for them.

    DDP waits until backward has reached every parameter, and counts a missing gradient as zero.
    """

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        # Other libraries' `with_cp` is reentrant, so backward would reach these parameters twice.
        reentrant = {
            parameter
            for child in module.modules()
            if getattr(child, "with_cp", False)
            and not type(child).__module__.startswith("swin_det")
            for parameter in child.parameters()
        }
        trainable = (parameter for parameter in module.parameters() if parameter.requires_grad)
        self._linked_parameters = [p for p in trainable if p not in reentrant]

    def _run_forward(self, data: Any, mode: str) -> Any:
        losses = super()._run_forward(data, mode)
        if mode == "loss" and self._linked_parameters and not self.find_unused_parameters:
            name = next(name for name in losses if "loss" in name)
            terms = losses[name] if isinstance(losses[name], list) else [losses[name]]
            losses[name] = [*terms, _ZeroLoss.apply(*self._linked_parameters)]
        return losses
