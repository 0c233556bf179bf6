"""Try each detector family in mmdet's configs with a narrow `SwinBackbone`.

    python tools/check_mmdet_configs.py [FAMILY ...]

One config of each family takes a training step and predicts, on random images and random weights.
Nothing is downloaded. The exit status is 1 if a family fails for any reason but a missing op.
mmdet's BoxInst needs scikit-image, and its PAA and LAD need scikit-learn.
"""

import argparse
import copy
import sys
import traceback
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from swin_det.openmmlab.compat.extension import MissingOpError, require_supplied_ops
from swin_det.openmmlab.config.tree import ConfigNode, as_list, get_type_name, iter_config_dicts

# isort: split
import mmdet
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs, demo_mm_proposals
from mmengine.config import Config, ConfigDict
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope

CONFIG_DIRECTORY = Path(mmdet.__file__).parent / ".mim" / "configs"
BACKBONE = dict(type="SwinBackbone", embed_dims=16, depths=(1, 1, 2, 1), num_heads=(1, 1, 2, 4))
STAGE_CHANNELS = (16, 32, 64, 128)
IMAGE_SIDE = 128
BATCH_SIZE = 2
MAX_BOXES = 12  # Of sampled RoIs, proposals and detections in each image.
# These need larger maps, for their pyramid levels or for the number of their queries.
LARGE_IMAGE_FAMILIES = ("ddq", "dino", "fpg", "nas_fpn")

SKIPPED_DIRECTORIES = {
    "not a detector: parts, datasets and training recipes": """
        _base_ albu_example cityscapes common deepfashion dsdl instaboost lvis misc objects365
        openimages pascal_voc reid resnet_strikes_back scratch selfsup_pretrain simple_copy_paste
        strong_baselines v3det wider_face""",
    "the method is another backbone, or is built into one": """
        centripetalnet convnext cornernet detectors efficientnet empirical_attention gcnet hrnet pvt
        regnet res2net resnest timm_example tridentnet""",
    "a video tracker": """
        bytetrack deepsort mask2former_vis masktrack_rcnn ocsort qdtrack sort strongsort""",
    "needs a language model": "glip grounding_dino mm_grounding_dino",
}
# The config to try, where the shortest name does not show the family's own method.
CONFIG_PATTERNS = {
    "carafe": "mask-rcnn_r50*",
    "cascade_rpn": "*faster-rcnn*",
    "centernet": "centernet-update_r50_fpn*",
    "dcn": "*_dpool*",
    "dcnv2": "*_mdpool*",
    "foveabox": "*r50*align*",
    "guided_anchoring": "ga-faster-rcnn_r50_fpn*",
    "htc": "htc_r50*",
    "legacy_1.x": "mask-rcnn*",
    "libra_rcnn": "libra-faster-rcnn_r50*",
    "pisa": "mask-rcnn_r50*",
    "rpn": "rpn_r50_fpn*",
    "ssd": "ssdlite*",
    "yolo": "yolov3_d53*",
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="a directory of the configs")
    families = parser.parse_args().families
    if unknown := sorted(set(families) - set(list_families())):
        parser.error(f"unknown family {unknown[0]}. Choose from: {', '.join(list_families())}")
    warnings.simplefilter("ignore")
    MMLogger.get_instance("check_mmdet_configs", log_level="ERROR")
    families_by_status = defaultdict(list)
    for family in families or list_families():
        path, status, detail = select_config(family), "works", ""
        try:
            check_config(path)
        except MissingOpError as error:
            status, detail = "needs compiled mmcv", f": {error.args[0]}"
        except Exception:
            status = "fails"
            traceback.print_exc()
        families_by_status[status].append(family)
        print(f"{family}/{path.name}: {status}{detail}", flush=True)
    if not families:
        for reason, names in SKIPPED_DIRECTORIES.items():
            families_by_status[f"skipped, {reason}"] = names.split()
    for status, names in families_by_status.items():
        print(f"\n{status} ({len(names)}): {', '.join(names)}")
    return int("fails" in families_by_status)


def list_families() -> list[str]:
    """Return the directories of mmdet's configs that are not skipped."""
    skipped = " ".join(SKIPPED_DIRECTORIES.values()).split()
    directories = (path.name for path in CONFIG_DIRECTORY.iterdir() if path.is_dir())
    return sorted(name for name in directories if name not in (*skipped, "__pycache__"))


def select_config(family: str) -> Path:
    """Return the family's config with the shortest name, preferring COCO and ResNet-50."""
    paths = (CONFIG_DIRECTORY / family).glob(f"{CONFIG_PATTERNS.get(family, '*')}.py")
    return min(paths, key=lambda p: ("coco" not in p.name, "r50" not in p.name, len(p.name), p))


def check_config(path: Path) -> None:
    """Raise unless the config, with a Swin backbone, updates that backbone and predicts."""
    init_default_scope("mmdet")
    torch.manual_seed(0)
    config = Config.fromfile(str(path)).to_dict()
    adapt_model(config["model"])
    model = revert_sync_batchnorm(MODELS.build(ConfigDict(config["model"])))
    require_supplied_ops(model)
    model.init_weights()
    MessageHub.get_current_instance().update_info_dict(dict(epoch=0, iter=1))  # As a runner does.
    side = 2 * IMAGE_SIDE if path.parent.name in LARGE_IMAGE_FAMILIES else IMAGE_SIDE
    batch = make_batch(config["model"], side)

    weight = getattr(model, "student", model).backbone.patch_embed.projection.weight
    gradients: list[torch.Tensor] = []
    weight.register_hook(gradients.append)
    optim_wrapper = dict(config["optim_wrapper"], type="OptimWrapper")
    optimizer = build_optim_wrapper(model, ConfigDict(optim_wrapper))
    model.train()  # The distillation detectors do not return themselves.
    losses = model.train_step(to_training_batch(batch, model), optimizer)
    if not (losses["loss"].isfinite() and gradients[0].isfinite().all() and gradients[0].any()):
        raise RuntimeError(f"The backbone's gradient is zero or not finite. Losses: {losses}")

    model.eval()
    with torch.no_grad():
        predictions = model.test_step(batch)
    for prediction in predictions:
        if "pred_panoptic_seg" in prediction:  # Random weights may predict no instance.
            is_valid = prediction.pred_panoptic_seg.shape == tuple(prediction.ori_shape)
        else:
            instances = prediction.pred_instances
            is_valid = len(instances) > 0 and instances.scores.isfinite().all()
        if not is_valid:
            raise RuntimeError(f"The prediction is empty or invalid: {prediction}")


def adapt_model(model: ConfigNode) -> None:
    """Replace each backbone, drop every source of weights, and lower the limits on boxes."""
    if isinstance(model.get("teacher_config"), str):
        teacher_path = CONFIG_DIRECTORY.parent / model["teacher_config"]
        model["teacher_config"] = Config.fromfile(str(teacher_path)).to_dict()
    for node in iter_config_dicts(model):
        for prefix in ("", "teacher_"):
            if f"{prefix}backbone" in node:
                replace_backbone(node, prefix)
        if "clip_border" in node:  # On a CPU, mmdet cannot paste a mask outside the image.
            node["clip_border"] = True
        if "teacher_ckpt" in node:
            node["teacher_ckpt"] = None
        if get_type_name(node) == "BatchFixedSizePad":
            node["size"] = (IMAGE_SIDE, IMAGE_SIDE)
        if get_type_name(node).endswith("Sampler") and "num" in node:
            node["num"] = MAX_BOXES
        for key in {"max_per_img", "max_per_image", "num_proposals"} & set(node):
            node[key] = MAX_BOXES
        # Untrained scores are below the usual thresholds, which would skip the post-processing.
        for key in {"score_thr", "conf_thr", "filter_thr", "mask_thr"} & set(node):
            node[key] = 0


def replace_backbone(detector: ConfigNode, prefix: str) -> None:
    """Give the neck, or the head if there is none, as many of the last stages as it takes."""
    necks = as_list(detector.get(f"{prefix}neck"))
    consumer = necks[0] if necks else detector["panoptic_head"]
    original = as_list(consumer["in_channels"])
    channels = sorted(STAGE_CHANNELS[-len(original) :], reverse=original[0] > original[-1])
    if get_type_name(consumer) == "SSDNeck":  # It passes the backbone's maps to the head.
        channels_of_head = [*channels, *consumer["out_channels"][len(channels) :]]
        consumer["out_channels"] = detector["bbox_head"]["in_channels"] = channels_of_head
    consumer["in_channels"] = channels[0] if isinstance(consumer["in_channels"], int) else channels
    stages = tuple(range(len(STAGE_CHANNELS)))[-len(channels) :]
    detector[f"{prefix}backbone"] = dict(BACKBONE, out_indices=stages)


def make_batch(model: ConfigNode, side: int) -> dict[str, Any]:
    """Return random images with every type of annotation that `model` trains on."""
    keys = {key for node in iter_config_dicts(model) for key in node}
    batch = demo_mm_inputs(
        BATCH_SIZE,
        (3, side, side),
        num_items=[3] * BATCH_SIZE,
        with_mask=bool(keys & {"mask_head", "panoptic_head"}),
        with_semantic=bool(keys & {"semantic_head", "panoptic_head"}),
    )
    proposals = demo_mm_proposals([(3, side, side)] * BATCH_SIZE, MAX_BOXES)
    for sample, sample_proposals in zip(batch["data_samples"], proposals, strict=True):
        sample.ignored_instances = sample.gt_instances[:0]
        sample.set_metainfo(dict(scale_factor=(1.0, 1.0), homography_matrix=torch.eye(3).numpy()))
        if get_type_name(model) == "FastRCNN":
            sample.proposals = sample_proposals
        if get_type_name(model) == "CrowdDet":  # It has one class.
            sample.gt_instances.labels.zero_()
    return batch


def to_training_batch(batch: dict[str, Any], model: torch.nn.Module) -> dict[str, Any]:
    """Return a copy of `batch`, repeated for each branch if `model` is semi-supervised."""
    if not hasattr(model, "student"):
        return copy.deepcopy(batch)
    branches = ("sup", "unsup_teacher", "unsup_student")
    return {key: {name: copy.deepcopy(value) for name in branches} for key, value in batch.items()}


if __name__ == "__main__":
    sys.exit(main())
