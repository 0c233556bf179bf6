"""Dataset loading and evaluation at COCO's size, compared with stock MMDetection."""

import argparse
import contextlib
import gc
import io
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swin_det.cli import main
from swin_det.structures.masks import encode_segmentation

from . import flags
from .harness import Bench, describe_machine, process_bytes
from .stock import build_stock_config, replace_types

TRAIN_IMAGES, VAL_IMAGES, INSTANCES_PER_IMAGE = 118_287, 5_000, 7.27
YOLO_LABEL_FILES = 100_000
WIDTH, HEIGHT = 640, 480
_SHAPES = 2_000
_LINKS_PER_FILE = 10_000
_METRICS = {"mmdet": "CocoMetric", "swin-det": "SwinCocoMetric"}
_STOCK_DATA_TYPES = {
    "SwinCocoDataset": "CocoDataset",
    "SwinCocoMetric": "CocoMetric",
    "SwinCheckpointHook": "CheckpointHook",
    "SwinLoadAnnotations": "LoadAnnotations",
    "SwinLoadImage": "LoadImageFromFile",
}
_CONFIG = """
_base_ = "swin_det::mask_rcnn_swin_t.py"
model = dict(backbone=dict(pretrained=None))
train_dataloader = dict(num_workers=2)
custom_hooks = [dict(type="FirstStepHook")]
"""
_ROWS = ("check", "yolo", "start", "score")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=_ROWS)
    parser.add_argument("--detections", type=int, default=50, help="for each scored image")
    parser.add_argument("--scale", type=float, default=1.0, help="of COCO's size")
    flags.add_repeats(parser, 3)
    parser.add_argument("--directory", type=Path, help="keep the generated data (0.5 GB) here")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (arguments.directory or Path(temporary_directory)).absolute()
        scales = {"a tenth": arguments.scale / 10, "full size": arguments.scale}
        full = directory / f"{arguments.scale:g}"
        jobs: dict[str, dict[str, tuple[Any, ...]]] = {
            "check": {
                name: (_measure_check, generate_dataset(directory / f"{scale:g}", scale))
                for name, scale in scales.items()
                if set(arguments.rows) != {"yolo"}
            },
            "yolo": {
                name: (_measure_check, generate_yolo_dataset(directory / f"yolo-{scale:g}", scale))
                for name, scale in scales.items()
                if "yolo" in arguments.rows
            },
            "start": {name: (_measure_startup, name == "mmdet", full) for name in _METRICS},
            "score": {
                name: (_measure_evaluation, metric, full, arguments.detections)
                for name, metric in _METRICS.items()
            },
        }
        rows = {row: _measure_medians(row, jobs[row], arguments.repeats) for row in arguments.rows}
    return {"machine": describe_machine(), **rows}


def _measure_medians(row: str, jobs: dict[str, tuple[Any, ...]], repeats: int) -> dict[str, Any]:
    """Run each sample in a new process, because annotations are cached within one."""
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            with Bench() as bench:
                samples[name].append(bench.call(name, *job))
    medians = {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in samples.items()
    }
    for name, measurements in medians.items():
        print(f"{row:6}{name:10}", *(f"{key} {value:.4g}  " for key, value in measurements.items()))
    return medians


def generate_dataset(root: Path, scale: float) -> Path:
    """Write a dataset with COCO's layout and size. The images are hard links to a few files."""
    for seed, (split, count) in enumerate([("train2017", TRAIN_IMAGES), ("val2017", VAL_IMAGES)]):
        file = root / "annotations" / f"instances_{split}.json"
        if not file.exists():
            rng = np.random.default_rng(seed)
            images = _link_images(root / split, round(count * scale), rng)
            file.parent.mkdir(exist_ok=True)
            file.write_text(_generate_annotations(images, rng))
    return root


def generate_yolo_dataset(root: Path, scale: float) -> Path:
    """Write a YOLO dataset with seven boxes in each label file, and 5% for validation."""
    if not (root / "data.yaml").exists():
        for seed, (split, fraction) in enumerate([("train", 0.95), ("val", 0.05)]):
            rng, count = np.random.default_rng(seed), round(YOLO_LABEL_FILES * scale * fraction)
            (root / "labels" / split).mkdir(parents=True)
            for image in _link_images(root / "images" / split, count, rng):
                boxes = rng.uniform([0.2, 0.2, 0.05, 0.05], [0.8, 0.8, 0.4, 0.4], (7, 4)).round(6)
                lines = (f"{i} {' '.join(map(str, box))}\n" for i, box in enumerate(boxes.tolist()))
                path = (root / "labels" / split / image["file_name"]).with_suffix(".txt")
                path.write_text("".join(lines))
        (root / "data.yaml").write_text("train: images/train\nval: images/val\nnc: 7\n")
    return root


def _link_images(directory: Path, count: int, rng: np.random.Generator) -> list[dict[str, Any]]:
    directory.mkdir(parents=True)
    names = [f"{number:012}.jpg" for number in range(count)]
    for number, name in enumerate(names):
        if offset := number % _LINKS_PER_FILE:
            os.link(directory / names[number - offset], directory / name)
        else:
            noise = Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8))
            noise.resize((WIDTH, HEIGHT)).save(directory / name)
    return [dict(id=n, file_name=name, width=WIDTH, height=HEIGHT) for n, name in enumerate(names)]


def _generate_annotations(images: list[dict[str, Any]], rng: np.random.Generator) -> str:
    from mmdet.datasets import CocoDataset

    categories = [dict(id=n, name=name) for n, name in enumerate(CocoDataset.METAINFO["classes"])]
    shapes = [json.dumps(_generate_shape(rng), separators=(",", ":"))[1:] for _ in range(_SHAPES)]
    count = round(len(images) * INSTANCES_PER_IMAGE)
    draws = rng.integers([len(images), _SHAPES], size=(count, 2)).tolist()
    # As in COCO, an image has several instances each of about three classes.
    annotations = ",".join(
        f'{{"id":{n},"image_id":{image},"category_id":{(image + 7 * (n % 3)) % 80},{shapes[shape]}'
        for n, (image, shape) in enumerate(draws, 1)
    )
    head = json.dumps(dict(info={}, images=images, categories=categories))
    return f'{head[:-1]},"annotations":[{annotations}]}}'


def _generate_shape(rng: np.random.Generator) -> dict[str, Any]:
    radii = np.exp(rng.uniform(1.5, 5)) * rng.uniform(0.7, 1.3, 2)
    angles = np.linspace(0, 2 * np.pi, rng.integers(8, 54), endpoint=False)
    vertices = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(0.8, 1, (len(angles), 1))
    points = (rng.uniform(radii, [WIDTH, HEIGHT] - radii) + radii * vertices).round(2)
    box = np.concatenate([points.min(axis=0), np.ptp(points, axis=0)]).round(2).tolist()
    return dict(segmentation=[points.ravel().tolist()], area=box[2] * box[3], iscrowd=0, bbox=box)


def _measure_check(root: Path) -> dict[str, float]:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["check", str(root), "--quick", "--sheet", str(root / "sheet.jpg")]) == 0
    return {"seconds": time.perf_counter() - start}


class _FirstStep(BaseException):
    """Ends a run once the first batch has arrived."""


def _measure_startup(stock: bool, root: Path) -> dict[str, float]:
    """Measure the time to the first step, and the memory that a loader worker copies."""
    start = time.perf_counter()
    from mmengine.hooks import Hook
    from mmengine.registry import HOOKS

    measurements = {}

    @HOOKS.register_module()
    class FirstStepHook(Hook):
        def before_train_iter(self, runner: Any, *_: Any, **__: Any) -> None:
            measurements["seconds"] = time.perf_counter() - start
            measurements["peak GB"] = process_bytes("VmHWM") / 1e9
            measurements["resident GB"] = process_bytes() / 1e9
            measurements["worker GB"] = (
                _measure_worker_copies(runner.train_dataloader.dataset) / 1e9
            )
            raise _FirstStep

    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        open(Path(temporary_directory, "out"), "w") as out,
    ):
        os.chdir(temporary_directory)
        Path("data").mkdir()
        Path("data/coco").symlink_to(root)
        Path("config.py").write_text(_CONFIG)
        with contextlib.suppress(_FirstStep), contextlib.redirect_stdout(out):
            _train_stock("config.py") if stock else main(["train", "config.py"])
        os.chdir(root)
    return measurements


def _train_stock(file: str) -> None:
    from mmengine import Config
    from mmengine.runner import Runner

    config = replace_types(Config.fromfile(file).to_dict(), _STOCK_DATA_TYPES)
    config.update(model=build_stock_config(config["model"]), work_dir="work", auto_scale_lr=None)
    config["default_hooks"]["checkpoint"].pop("minutes")
    Runner.from_cfg(Config(config)).train()


def _measure_worker_copies(dataset: Any) -> float:
    gc.freeze()  # So that a collection in the worker does not count the libraries' objects.
    context = multiprocessing.get_context("fork")
    copied = context.Value("d")
    worker = context.Process(target=_read_worker_shard, args=(dataset, copied))
    worker.start()
    worker.join()
    return copied.value


def _read_worker_shard(dataset: Any, copied: Any) -> None:
    for index in range(0, len(dataset), 4):
        dataset.get_data_info(index)
    tokens = Path("/proc/self/smaps_rollup").read_text().split()
    copied.value = int(tokens[tokens.index("Private_Dirty:") + 1]) * 1024


def _measure_evaluation(metric_type: str, root: Path, detections: int) -> dict[str, float]:
    """Measure the time from the annotation file and encoded masks to the metrics."""
    from mmdet.datasets import CocoDataset
    from mmdet.registry import METRICS

    file = root / "annotations" / "instances_val2017.json"
    samples, metric_class = _generate_predictions(file, detections), METRICS.get(metric_type)
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        metric = metric_class(ann_file=str(file), metric=["bbox", "segm"])
        metric.dataset_meta = CocoDataset.METAINFO
        for sample in samples:
            metric.process({}, [sample])
        measurements = metric.evaluate(len(samples))
    seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        **{key: measurements[f"coco/{key}"] for key in ("bbox_mAP", "segm_mAP")},
    }


def _generate_predictions(file: Path, count: int) -> list[dict[str, Any]]:
    """Return each image's instances, slightly shifted, and lower-scoring false positives."""
    import torch

    rng, content = np.random.default_rng(0), json.loads(file.read_text())
    detections: dict[int, list[tuple[Any, ...]]] = {image["id"]: [] for image in content["images"]}

    def shift_shape(shape: dict[str, Any]) -> tuple[Any, ...]:
        shift, (x, y, width, height) = rng.normal(0, 1.5), shape["bbox"]
        mask = encode_segmentation(np.add(shape["segmentation"], shift).tolist(), HEIGHT, WIDTH)
        return np.add([x, y, x + width, y + height], shift).tolist(), mask

    for item in content["annotations"]:
        detections[item["image_id"]].append(
            (*shift_shape(item), item["category_id"], rng.uniform(0.3, 1))
        )
    false_positives, samples = [shift_shape(_generate_shape(rng)) for _ in range(_SHAPES)], []
    for image_id, rows in detections.items():
        for index in rng.integers(_SHAPES, size=count).tolist():
            rows.append(
                (*false_positives[index], (image_id + 7 * (index % 10)) % 80, rng.uniform(0, 0.5))
            )
        boxes, masks, labels, scores = zip(*rows[:count], strict=True)
        tensors = dict(bboxes=boxes, labels=labels, scores=scores)
        predictions = {key: torch.tensor(values) for key, values in tensors.items()}
        samples.append(
            dict(
                img_id=image_id,
                ori_shape=(HEIGHT, WIDTH),
                pred_instances={**predictions, "masks": [dict(mask) for mask in masks]},
            )
        )
    return samples
