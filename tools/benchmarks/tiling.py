"""A mosaic of validation images through `Detector`, and through SAHI on stock MMDetection.

It also scores the same images one by one, and enlarged four times, which must not be tiled.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import swin_det
from swin_det.cli.heap import disable_heap_trimming
from swin_det.data.discovery import find_evaluation_source
from swin_det.evaluation import evaluate_results
from swin_det.structures.tiles import MIN_OVERLAP

from . import flags
from .harness import Bench, describe_machine
from .stock import build_stock_config

ENLARGEMENT = 4

Entries = list[dict[str, Any]]  # COCO results


@dataclass(frozen=True)
class Mosaics:
    """Generated images, whose ids are their indices, and their COCO annotation file."""

    images: list[Path]
    annotation_path: Path

    def score(self, entries: Entries) -> dict[str, float]:
        """Return the box and mask AP of `entries`."""
        path = self.annotation_path.with_suffix(".results.json")
        path.write_text(json.dumps(entries))
        metrics = evaluate_results(find_evaluation_source(self.annotation_path), path)[0]
        return {key: ap for key, ap in metrics.get_metrics().items() if key.endswith("_mAP")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a Mask R-CNN trained on --data")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(os.environ.get("SWIN_DET_TEST_DATA", "data"), "fruits_nuts"),
        help="a directory with images/ of one size and polygons in annotations/val.json",
    )
    parser.add_argument("--grid", type=int, nargs=2, default=(8, 6), metavar=("COLUMNS", "ROWS"))
    flags.add_device(parser)
    flags.add_repeats(parser, 2)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    detector = swin_det.Detector(arguments.checkpoint, device=arguments.device)
    rows: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as name, Bench() as bench:
        write = partial(_write_mosaics, arguments.data, Path(name))
        for title, mosaics in (("one by one", write()), ("enlarged", write(scale=ENLARGEMENT))):
            results = detector(mosaics.images)
            entries = [entry for i, result in enumerate(results) for entry in result.to_coco(i)]
            tiled_count = sum(bool(result.tile_size) for result in results)
            rows[title] = mosaics.score(entries) | dict(tiled_images=tiled_count)

        mosaics = write(grid=arguments.grid)
        (image,), options = mosaics.images, (arguments.checkpoint, arguments.device)
        result = detector(image)
        rows["mosaic"] = mosaics.score(result.to_coco(0)) | dict(tile_size=result.tile_size)
        if not result.tile_size:
            raise SystemExit(f"The mosaic was not tiled: enlarge --grid. {rows}")

        def record_scores(outputs: dict[str, Entries]) -> None:
            rows.update({title: mosaics.score(entries) for title, entries in outputs.items()})

        builders = {"swin-det": _build_detector_step, "SAHI": _build_sahi_step}
        steps = {n: partial(f, *options, image, result.tile_size) for n, f in builders.items()}
        measurements = bench.compare(steps, arguments.repeats, record_scores)
    for title, m in measurements.items():
        speedup = measurements["SAHI"].seconds / m.seconds
        rows[title] |= dict(seconds=m.seconds, speed_over_sahi=speedup, peak_mb=m.peak_bytes / 1e6)
    for title, row in rows.items():
        print(f"{title:12}", ", ".join(f"{key} {value:.4g}" for key, value in row.items()))
    return dict(machine=describe_machine(arguments.device), grid=arguments.grid, rows=rows)


def _write_mosaics(
    data: Path, directory: Path, scale: int = 1, grid: Sequence[int] | None = None
) -> Mosaics:
    """Write each validation image, or with `grid` one mosaic that cycles through them."""
    coco = json.loads((data / "annotations/val.json").read_text())
    sources, (column_count, row_count) = coco["images"], grid or (1, 1)
    size = np.array([sources[0]["width"], sources[0]["height"]]) * scale
    stem, images, annotations = f"{column_count}x{row_count}x{scale}", [], []
    for image_id in range(1 if grid else len(sources)):
        mosaic = Image.new("RGB", (size * (column_count, row_count)).tolist())
        for cell in range(column_count * row_count):
            source = sources[(image_id + cell) % len(sources)]
            origin = size * divmod(cell, column_count)[::-1]
            with Image.open(data / "images" / source["file_name"]) as image:
                mosaic.paste(image.resize(size.tolist()), origin.tolist())
            annotations += [
                _move_annotation(annotation, scale, origin) | dict(image_id=image_id)
                for annotation in coco["annotations"]
                if annotation["image_id"] == source["id"]
            ]
        name = f"{stem}_{image_id}.png"
        mosaic.save(directory / name, compress_level=1)
        images.append(dict(id=image_id, file_name=name, width=mosaic.width, height=mosaic.height))
    annotations = [annotation | dict(id=i) for i, annotation in enumerate(annotations, 1)]
    path = directory / f"{stem}.json"
    path.write_text(json.dumps(coco | dict(images=images, annotations=annotations)))
    return Mosaics([directory / image["file_name"] for image in images], path)


def _move_annotation(annotation: dict[str, Any], scale: int, origin: np.ndarray) -> dict[str, Any]:
    polygons = (np.reshape(points, (-1, 2)) * scale for points in annotation["segmentation"])
    return annotation | dict(
        area=annotation["area"] * scale**2,
        bbox=(np.multiply(annotation["bbox"], scale) + np.pad(origin, (0, 2))).tolist(),
        segmentation=[(points + origin).ravel().tolist() for points in polygons],
    )


def _build_detector_step(
    checkpoint: Path, device: str, image: Path, tile_size: int
) -> Callable[[], Entries]:
    disable_heap_trimming()  # As `swin-det predict` does.
    detector = swin_det.Detector(checkpoint, device=device, tile_size=tile_size)
    return lambda: detector(image).to_coco(0)


def _build_sahi_step(
    checkpoint: Path, device: str, image: Path, tile_size: int
) -> Callable[[], Entries]:
    """SAHI with the same weights, tiles and threshold, and without its whole-image pass."""
    from mmengine import Config
    from sahi.models.mmdet import MmdetDetectionModel
    from sahi.predict import get_sliced_prediction

    from swin_det.openmmlab.config.stored import find_test_dataset
    from swin_det.openmmlab.restore import restore_detector

    restored = restore_detector(checkpoint)
    pipeline = [dict(type="LoadImageFromFile"), *find_test_dataset(restored.config)["pipeline"][1:]]
    pipeline = [node for node in pipeline if "LoadAnnotations" not in node["type"]]
    train_pipeline = [dict(type="LoadAnnotations", with_mask=True)]
    config = Config(
        dict(
            default_scope="mmdet",
            model=build_stock_config(restored.config["model"]),
            train_dataloader=dict(dataset=dict(type="CocoDataset", pipeline=train_pipeline)),
            test_dataloader=dict(dataset=dict(type="CocoDataset", pipeline=pipeline)),
            visualizer=dict(type="DetLocalVisualizer", name="visualizer"),
        )
    )
    config.dump(config_path := str(image.with_name("stock.py")))
    meta = dict(dataset_meta=dict(classes=restored.classes))
    weights_path = str(image.with_name("stock.pth"))
    torch.save(dict(state_dict=restored.model.state_dict(), meta=meta), weights_path)
    threshold = config.model.test_cfg.rcnn.score_thr
    model = MmdetDetectionModel(
        weights_path, config_path=config_path, device=device, confidence_threshold=threshold
    )

    def predict() -> Entries:
        sizes = tile_size, tile_size, MIN_OVERLAP, MIN_OVERLAP
        result = get_sliced_prediction(
            str(image), model, *sizes, perform_standard_pred=False, verbose=0
        )
        keys = "image_id", "category_name", "bbox", "score", "segmentation"
        return [{key: entry[key] for key in keys} for entry in result.to_coco_predictions(0)]

    return predict
