"""A whole fine-tune on a small dataset: our command beside MMDetection's own train.py."""

import argparse
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

import swin_det

from .commands import OUR_TRAIN_SCRIPT, STOCK_CONFIG, find_in_mmdet, run_script

_SCORES = {"box AP": "coco/bbox_mAP", "mask AP": "coco/segm_mAP"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the finetune case")
    group.add_argument(
        "--finetune-data",
        type=Path,
        default=Path(os.environ.get("SWIN_DET_TEST_DATA", "data"), "fruits_nuts"),
        help="a directory with images/, annotations/train.json and annotations/val.json",
    )
    group.add_argument("--epochs", type=int, default=16, help="of each side")
    group.add_argument("--image-size", type=int, default=384, metavar="LONG_SIDE", help="in pixels")
    group.add_argument("--seed", type=int, default=0, help="of each side")
    group.add_argument("--stock-only", action="store_true", help="do not run our command")


def compare(arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Run each command once, from the interpreter's start to its exit. Logs go beside --json."""
    data, logs = arguments.finetune_data.resolve(), arguments.json.parent
    if not (data / "annotations/train.json").is_file():
        raise SystemExit(f"{data} has no annotations/train.json: set --finetune-data.")
    with tempfile.TemporaryDirectory() as directory:
        ours, stock = Path(directory, "ours"), Path(directory, "stock")
        weights, config = Path(directory, "swin_t.pth"), Path(directory, "stock.py")
        # This also downloads the weights, so that neither side waits for them.
        backbone = swin_det.SwinBackbone("swin_t", pretrained="imagenet")
        torch.save(backbone.state_dict(prefix="backbone."), weights)
        _build_stock_config(data, weights, arguments).dump(str(config))

        flags = {"data": data, "work-dir": ours, "batch-size": 1, "epochs": arguments.epochs}
        flags |= {"image-size": arguments.image_size, "seed": arguments.seed}
        options = ["finetune.py", *(f"--{flag}={value}" for flag, value in flags.items())]
        options += ["--cfg-options", "model.backbone.pretrained=imagenet"]
        rows = {}
        if not arguments.stock_only:
            rows["ours"] = run_script(OUR_TRAIN_SCRIPT, options, logs / "ours.log")
            rows["ours"] |= _parse_scores((ours / "metrics.json").read_text())

        options = [str(config), f"--work-dir={stock}"]
        rows["stock"] = run_script(find_in_mmdet("tools/train.py"), options, logs / "stock.log")
        (scalars,) = stock.glob("*/vis_data/scalars.json")
        rows["stock"] |= _parse_scores(scalars.read_text().splitlines()[-1])
    return rows


def _parse_scores(text: str) -> dict[str, float]:
    # CocoMetric reports nothing for a model that detects nothing.
    return {name: json.loads(text).get(key, 0.0) for name, key in _SCORES.items()}


def _build_stock_config(data: Path, weights: Path, arguments: argparse.Namespace) -> Config:
    """MMDetection's own Swin-T recipe, tuned for a few images. It scores and saves only once."""
    train = json.loads((data / "annotations/train.json").read_text())
    classes = [category["name"] for category in train["categories"]]
    steps = arguments.epochs * len(train["images"])
    warmup = dict(type="LinearLR", start_factor=0.01, end=min(10, steps // 2))
    decay = dict(type="CosineAnnealingLR", eta_min_ratio=0.01, begin=steps // 2, end=steps)
    changes: dict[str, Any] = {
        "custom_imports": dict(imports=["swin_det"]),  # for the ops that mmcv-lite lacks
        "randomness": dict(seed=arguments.seed),
        "model.backbone.drop_path_rate": 0.1,
        "model.backbone.convert_weights": False,
        "model.backbone.init_cfg.checkpoint": str(weights),
        "model.roi_head.bbox_head.num_classes": len(classes),
        "model.roi_head.mask_head.num_classes": len(classes),
        "model.train_cfg.rcnn.sampler.num": 128,
        "model.train_cfg.rpn_proposal.max_per_img": 300,
        "model.test_cfg.rpn.max_per_img": 200,
        "optim_wrapper.optimizer.lr": 2e-4,
        "param_scheduler": [dict(part, by_epoch=False) for part in (warmup, decay)],
        "train_cfg.max_epochs": arguments.epochs,
        "train_cfg.val_interval": arguments.epochs,
        "default_hooks.checkpoint.interval": arguments.epochs,
        "train_dataloader.batch_size": 1,
        "val_evaluator.ann_file": str(data / "annotations/val.json"),
    }
    config = Config.fromfile(str(find_in_mmdet(STOCK_CONFIG)))
    config.merge_from_dict(changes)
    for split in ("train", "val"):
        dataset = config[f"{split}_dataloader"].dataset
        dataset.update(data_root=str(data), ann_file=f"annotations/{split}.json")
        dataset.update(data_prefix=dict(img="images"), metainfo=dict(classes=classes))
        (resize,) = (step for step in dataset.pipeline if step.type == "Resize")
        resize.scale = (arguments.image_size,) * 2
    return config
