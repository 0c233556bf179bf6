"""Make mmengine read checkpoints through swin-det's restricted reader.

mmengine 0.10.7 pickles objects into its checkpoints that torch 2.6 and later refuse to load, and
unpickles downloads without restriction. onedl-mmengine 0.10.12 retries a refused file unrestricted.
"""

from pathlib import Path
from typing import Any

import torch


def patch_loader() -> None:
    """Replace mmengine's loaders for local files and URLs."""
    from mmengine.runner.checkpoint import CheckpointLoader

    CheckpointLoader.register_scheme("", load_from_local, force=True)
    CheckpointLoader.register_scheme(("http://", "https://"), load_from_http, force=True)


# mmengine's log derives the backend's name from these two function names.
def load_from_local(filename: str, map_location: Any = None) -> dict[str, Any]:
    path = Path(filename).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {filename}.")
    return _read_to_device(str(path), map_location)


def load_from_http(url: str, map_location: Any = None) -> dict[str, Any]:
    return _read_to_device(url, map_location)


def _read_to_device(source: str, map_location: Any) -> dict[str, Any]:
    from mmengine.utils import apply_to

    from swin_det.checkpoint import read_checkpoint

    checkpoint = read_checkpoint(source)
    if isinstance(map_location, str | torch.device) and torch.device(map_location).type != "cpu":
        return apply_to(checkpoint, torch.is_tensor, lambda tensor: tensor.to(map_location))
    return checkpoint
