"""Resolving a config for mmdet's analysis scripts, which build its parts without `SwinRunner`."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from swin_det.openmmlab.config.dump import TextSafeConfig, dump_config
from swin_det.openmmlab.config.load import find_config, parse_option_value
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.validate import RUNNER_TYPE, require_data_root_applied
from swin_det.openmmlab.training.distributed import detect_hardware, select_device
from swin_det.openmmlab.training.plan import plan_from_config


def write_script_config(config_name: str, arguments: Sequence[str], directory: Path) -> Path:
    """Write the config as mmdet's `train.py` would run it, and return its path.

    Args:
        config_name: The config's path or name. One without `SwinRunner` is returned as it is.
        arguments: The script's command line, which may have `--cfg-options`.
        directory: An empty directory for the resolved file.
    """
    path = find_config(config_name)
    source = LoadedConfig.load(path)
    if source.values.get("runner_type") != RUNNER_TYPE:
        return path
    require_data_root_applied(cfg_options := _parse_cfg_options(arguments), source)
    source = source.with_options(cfg_options | {"resume": False, "prefer_coco_weights": False})
    config = plan_from_config(source, detect_hardware(select_device(None))).config
    # test_robustness.py reads `dataset_type` and assigns to `init_cfg.type`.
    config.setdefault("dataset_type", "CocoDataset")
    if backbone := config.get("model", {}).get("backbone"):
        backbone["init_cfg"] = backbone.get("init_cfg") or {}
    dump_config(TextSafeConfig(config, cfg_text="", filename=path), directory)
    return directory / f"{source.name}.py"


def _parse_cfg_options(arguments: Sequence[str]) -> dict[str, Any]:
    if "--cfg-options" not in arguments:
        return {}
    following = arguments[arguments.index("--cfg-options") + 1 :]
    pairs = (word.partition("=") for word in takewhile(lambda w: not w.startswith("-"), following))
    return {key: parse_option_value(value) for key, _, value in pairs}
