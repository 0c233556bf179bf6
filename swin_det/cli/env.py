"""`swin-det env`: print versions, ops and devices for a bug report, even in a broken install."""

import argparse
import importlib
import platform
from collections.abc import Callable
from pathlib import Path

import swin_det
from swin_det.openmmlab.compat import extension, versions

_LIBRARIES = (
    "torch",
    "torchvision",
    "triton",
    "numba",
    "timm",
    "numpy",
    "huggingface_hub",
    "hotcoco",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments."""


def run(arguments: argparse.Namespace) -> int:
    _print_row("swin-det", f"{swin_det.__version__} ({Path(swin_det.__file__).parent})")
    _print_row("Python", f"{platform.python_version()} on {platform.platform()}")
    for name in _LIBRARIES:
        _print_row(name, versions.get_installed_version(name) or "not installed")
    for name, version in versions.get_installed_distributions().items():
        _print_row(name, version)
    probes = {
        "stack": _describe_stack,
        "mmcv ops": _describe_ops,
        "devices": _describe_devices,
        "attention": _describe_attention,
    }
    successes = [_run_probe(label, probe) for label, probe in probes.items()]
    return 0 if all(successes) else 1


def _print_row(label: str, text: str) -> None:
    print(f"{label:<19}{text}".replace("\n", "\n" + " " * 19))


def _run_probe(label: str, probe: Callable[[], str]) -> bool:
    try:
        with versions.translate_import_errors():
            _print_row(label, probe())
    except Exception as error:  # Any failure belongs in the report.
        _print_row(label, f"FAILED: {error}")
        return False
    return True


def _describe_stack() -> str:
    stack = versions.detect_stack()
    versions.check_requirements()
    return stack


def _describe_ops() -> str:
    importlib.import_module("mmcv.ops")
    ops = importlib.import_module(extension.MODULE_NAME)
    if not extension.is_stub_in_use():
        return f"compiled ({ops.__file__})"
    names = [name.removesuffix("_forward") for name in vars(ops) if not name.startswith("_")]
    return "swin-det's: " + ", ".join(name for name in names if "_backward" not in name)


def _describe_devices() -> str:
    import torch

    capability = torch.backends.cpu.get_cpu_capability()
    lines = [f"cpu: {platform.machine()}, {capability}, {torch.get_num_threads()} threads"]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        memory = gpu.total_memory / 2**30
        lines.append(f"cuda:{index}: {gpu.name}, {memory:.0f} GiB, CUDA {torch.version.cuda}")
    return "\n".join(lines)


def _describe_attention() -> str:
    import torch

    from swin_det.ops import numba

    backbone = swin_det.SwinBackbone()
    paths = {"cpu": "numba" if numba.is_available() else "portable"}
    for index in range(torch.cuda.device_count()):
        paths[f"cuda:{index}"] = backbone.attention_path(f"cuda:{index}")
    return "\n".join(f"{device}: {path}" for device, path in paths.items())
