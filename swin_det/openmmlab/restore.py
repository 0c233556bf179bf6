"""Rebuild a trained detector from its checkpoint. Every command and API goes through here."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from mmdet.datasets import CocoDataset
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope

from swin_det.checkpoint import (
    Checkpoint,
    CheckpointSource,
    find_checkpoint,
    get_checkpoint_classes,
    load_detector,
    read_checkpoint,
)
from swin_det.checkpoint.detector import count_box_head_classes
from swin_det.data.json_files import read_json
from swin_det.errors import CheckpointError, ConfigError, DatasetError, SwinDetError
from swin_det.openmmlab.autocast import keep_geometry_in_float32
from swin_det.openmmlab.config import data, recorded
from swin_det.openmmlab.config.image_size import MAX_AUTO_SIDE, resolve_auto_scales, set_long_side
from swin_det.openmmlab.config.load import load_config
from swin_det.openmmlab.config.stored import (
    find_test_dataset,
    get_stored_config,
    load_stored_config,
)
from swin_det.openmmlab.config.tree import (
    ConfigNode,
    as_list,
    get_by_path,
    get_type_name,
    iter_config_dicts,
    merge_options,
)

logger = logging.getLogger(__name__)

ConfigSource: TypeAlias = str | os.PathLike[str] | Config | ConfigNode
CategoryId = int | str | None

_MAX_IMAGE_SIZE = 8192
_COCO_CLASSES = tuple(CocoDataset.METAINFO["classes"])
_COCO_IDS = tuple(i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83))
# These options change what the weights compute without changing any shape.
_MODEL_DEFINING_KEYS = frozenset(
    {"scales", "ratios", "strides", "base_sizes", "octave_base_scale", "center_offset"}
    | {"target_means", "target_stds", "featmap_strides", "finest_scale", "start_level", "qk_scale"}
)
_SCOPE_LOCK = threading.RLock()


@dataclass(frozen=True)
class RestoredDetector:
    """The result of `restore_detector`.

    Attributes:
        model: The MMDetection model, in evaluation mode on the CPU.
        config: The resolved config that it was built from.
        classes: The class name of each label.
        category_ids: The dataset's category id of each label, or None where it is unknown.
        meta: The checkpoint's `meta` dict.
    """

    model: Any
    config: ConfigNode
    classes: tuple[str, ...]
    category_ids: tuple[CategoryId, ...]
    meta: dict[str, Any]


def restore_detector(
    checkpoint: Checkpoint | CheckpointSource,
    config: ConfigSource | None = None,
    *,
    image_size: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    is_resolved: bool = False,
) -> RestoredDetector:
    """Build a detector and load every weight unchanged. No pretrained weights are read.

    Args:
        checkpoint: A file, a URL, a work dir, or the result of `read_checkpoint`.
        config: A config, or its path or name. Defaults to the one stored in the checkpoint.
        image_size: The long side to resize images to, instead of the checkpoint's.
        overrides: Values by dotted key, as in `--cfg-options`. They are applied last.
        is_resolved: Use `config` as it is, instead of passing it through `resolve_config`.
    """
    if image_size is not None and not 1 <= image_size <= _MAX_IMAGE_SIZE:
        raise ConfigError(f"The image size must be from 1 to {_MAX_IMAGE_SIZE}, not {image_size}.")
    if not isinstance(checkpoint, dict):
        checkpoint = read_checkpoint(find_checkpoint(checkpoint))
    with use_mmdet_scope():
        resolved = _load_plain_config(config) if is_resolved else resolve_config(checkpoint, config)
        if image_size is not None:
            set_long_side(resolved, image_size)
        resolved = merge_options(resolved, overrides or {})
        if stored := get_stored_config(checkpoint):
            _check_same_model(resolved["model"], stored["model"], "model")
        model = _build_model(resolved["model"])
    load_detector(model, checkpoint, finetune=False)
    classes = _resolve_classes(checkpoint, resolved)
    category_ids = _resolve_category_ids(checkpoint, resolved, classes)
    return RestoredDetector(model, resolved, classes, category_ids, checkpoint.get("meta") or {})


def resolve_config(checkpoint: Checkpoint, config: ConfigSource | None) -> ConfigNode:
    """Return a copy of `config` with the checkpoint's classes, image size and normalization.

    Without `config`, return the validated config that the checkpoint stores.
    """
    if config is None:
        return load_stored_config(checkpoint)
    resolved = _load_plain_config(config)
    if stored := get_stored_config(checkpoint):
        recorded.apply_recorded_settings(resolved, stored)
    classes, num_classes = get_checkpoint_classes(checkpoint), _count_classes(resolved)
    # mmdet trains a head with 80 classes on a dataset with three, without an error.
    has_unnamed_outputs = 0 < len(classes) < num_classes == count_box_head_classes(checkpoint)
    if classes and len(classes) != num_classes and not has_unnamed_outputs:
        data.set_classes(resolved, classes)
    resolve_auto_scales(resolved, MAX_AUTO_SIDE)
    return resolved


@contextmanager
def use_mmdet_scope() -> Iterator[None]:
    """Look types up in mmdet's registries. The scope is global, so threads enter one at a time."""
    with _SCOPE_LOCK, DefaultScope.overwrite_default_scope("mmdet"):
        yield


def _load_plain_config(config: Any) -> ConfigNode:
    if isinstance(config, str | os.PathLike):
        config = load_config(config)
    plain_config = (config if isinstance(config, Config) else Config(config)).to_dict()
    if not isinstance(plain_config.get("model"), Mapping):
        raise ConfigError("The config has no `model`. `swin-det configs` lists complete configs.")
    return plain_config


def _check_same_model(node: Any, stored: Any, path: str) -> None:
    """Raise if a model-defining option differs from the one that the checkpoint was trained with.

    A dict in `node` that omits such an option takes the stored value.
    """
    if isinstance(node, list | tuple) and isinstance(stored, list | tuple):
        for index, (item, stored_item) in enumerate(zip(node, stored, strict=False)):
            _check_same_model(item, stored_item, f"{path}.{index}")
    if not (isinstance(node, dict) and isinstance(stored, dict)):
        return
    for key, stored_value in stored.items():
        values = as_list(stored_value)
        if key not in _MODEL_DEFINING_KEYS or not all(isinstance(v, int | float) for v in values):
            _check_same_model(node.get(key), stored_value, f"{path}.{key}")
        elif as_list(node.setdefault(key, stored_value)) != values:
            raise CheckpointError(
                f"The checkpoint was trained with {path}.{key}={stored_value}, and the config has "
                f"{node[key]}. Use the config in the checkpoint's work dir, or set that option."
            )


def _build_model(model_config: ConfigNode) -> Any:
    for node in iter_config_dicts(model_config):
        # SwinMaskHead gives the same masks without allocating an image-sized array for each.
        if get_type_name(node) == "FCNMaskHead":
            node["type"] = "SwinMaskHead"
    try:
        model = MODELS.build(Config(dict(model=model_config)).model)
    except SwinDetError:
        raise
    except Exception as error:  # mmdet reports an invalid option with any exception type.
        raise ConfigError(f"Cannot build the config's model: {error!r}") from error
    model = revert_sync_batchnorm(model)
    keep_geometry_in_float32(model)
    model.eval()
    return model


def _count_classes(config: ConfigNode) -> int:
    for node in iter_config_dicts(config["model"], skip=("backbone", "rpn_head", "semantic_head")):
        if "num_things_classes" in node:
            return node["num_things_classes"] + node["num_stuff_classes"]
        if "num_classes" in node:
            return node["num_classes"]
    return len(_COCO_CLASSES)


def _resolve_classes(checkpoint: Checkpoint, config: ConfigNode) -> tuple[str, ...]:
    """Return a name for each output of the heads. An unnamed one is named by its label."""
    num_classes = _count_classes(config)
    names = get_checkpoint_classes(checkpoint) or data.get_config_classes(config)
    if not names and num_classes == len(_COCO_CLASSES):
        logger.warning("The checkpoint and the config name no classes: using COCO's 80, as mmdet.")
        return _COCO_CLASSES
    return (*names[:num_classes], *map(str, range(len(names), num_classes)))


def _resolve_category_ids(
    checkpoint: Checkpoint, config: ConfigNode, classes: tuple[str, ...]
) -> tuple[CategoryId, ...]:
    """Use the checkpoint's ids, else those in the config's test annotations, else COCO's."""
    stored_ids = as_list(get_by_path(checkpoint, "meta.dataset_meta.category_ids"))
    if 0 < len(stored_ids) <= len(classes):
        return (*stored_ids, *[None] * (len(classes) - len(stored_ids)))
    ids_by_name = _read_category_ids(config)
    if classes == _COCO_CLASSES and not ids_by_name.keys() >= set(classes):
        return _COCO_IDS
    return tuple(map(ids_by_name.get, classes))


def _read_category_ids(config: ConfigNode) -> dict[str, CategoryId]:
    """Return the ids by name in the config's test annotations, if that is a readable COCO file."""
    with suppress(CheckpointError, DatasetError, LookupError, TypeError):
        dataset = find_test_dataset(config)
        path = Path(dataset.get("data_root") or "", dataset["ann_file"])
        if path.is_file():
            return {category["name"]: category["id"] for category in read_json(path)["categories"]}
    return {}
