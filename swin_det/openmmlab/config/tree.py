"""Traversing and editing a config that consists of plain dicts and lists."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine.config import Config

from swin_det.errors import ConfigError

ConfigNode = dict[str, Any]

AUTO = "auto"
STAGES = ("train", "val", "test")


def iter_config_dicts(tree: Any, skip: tuple[str, ...] = ()) -> Iterator[ConfigNode]:
    """Yield every dict in `tree`, parents first, except those under the keys in `skip`."""
    if isinstance(tree, dict):
        yield tree
        for key, value in list(tree.items()):
            if key not in skip:
                yield from iter_config_dicts(value, skip)
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from iter_config_dicts(item, skip)


def iter_config_items(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `(dotted path, value)` for every scalar and every empty container in `tree`."""
    if isinstance(tree, dict | list | tuple) and tree:
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from iter_config_items(value, f"{prefix}.{key}" if prefix else str(key))
    elif prefix:
        yield prefix, tree


def get_type_name(node: ConfigNode) -> str:
    """Return the node's `type` without its scope."""
    node_type = node.get("type", "")
    return getattr(node_type, "__name__", str(node_type)).rpartition(".")[2]


def get_by_path(tree: Any, path: str) -> Any:
    """Return the value at a dotted path in `--cfg-options` syntax, or None."""
    for key in path.split("."):
        if isinstance(tree, list | tuple) and key.isdigit() and int(key) < len(tree):
            tree = tree[int(key)]
        elif isinstance(tree, dict):
            tree = tree.get(key)
        else:
            return None
    return tree


def set_by_path(tree: ConfigNode, path: str, value: Any) -> None:
    """Set the value at a dotted path, if its parent dict exists."""
    parent_path, _, key = path.rpartition(".")
    parent = get_by_path(tree, parent_path) if parent_path else tree
    if isinstance(parent, dict):
        parent[key] = value


def as_list(value: Any) -> list[Any]:
    """Return a config value that may be None, one item or a sequence as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def get_dataloaders(config: ConfigNode) -> dict[str, ConfigNode]:
    """Return the config's data loaders by stage."""
    loaders = {stage: config.get(f"{stage}_dataloader") for stage in STAGES}
    return {stage: loader for stage, loader in loaders.items() if loader}


def get_leaf_datasets(loader: ConfigNode) -> list[ConfigNode]:
    """Return the datasets that read files, from inside any dataset wrappers."""
    candidates = iter_config_dicts(loader.get("dataset"), skip=("pipeline",))
    return [node for node in candidates if "ann_file" in node and "dataset" not in node]


def get_all_leaf_datasets(config: ConfigNode) -> list[ConfigNode]:
    """Return the leaf datasets of every data loader, in the order of `STAGES`."""
    loaders = get_dataloaders(config).values()
    return [dataset for loader in loaders for dataset in get_leaf_datasets(loader)]


def find_transforms(config: ConfigNode, *type_names: str) -> list[ConfigNode]:
    """Return the transforms of the given types in every data loader."""
    nodes = iter_config_dicts(list(get_dataloaders(config).values()))
    return [node for node in nodes if get_type_name(node) in type_names]


def merge_options(config: ConfigNode, cfg_options: Mapping[str, Any]) -> ConfigNode:
    """Return a copy of `config` with `--cfg-options` applied."""
    merged = Config(config)
    try:
        for path, value in cfg_options.items():
            merged.merge_from_dict(_nest_custom_key(path, value))
    except (KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"--cfg-options do not match the config at {path}: {error}. "
            "Index a list by number, as in model.train_cfg.rcnn.0."
        ) from error
    return merged.to_dict()


def _nest_custom_key(path: str, value: Any) -> dict[str, Any]:
    """Keep a name in `custom_keys` whole, although it has dots, as `shared_fcs.0` does."""
    if match := re.fullmatch(r"(.+\.custom_keys)\.(.+)\.(lr_mult|decay_mult)", path):
        return {match[1]: {match[2]: {match[3]: value}}}
    return {path: value}
