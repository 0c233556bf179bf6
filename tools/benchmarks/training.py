"""The whole training command on COCO's mixed sizes: `tools/train.py` beside MMDetection's own."""

import argparse
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from mmengine.config import Config

from . import flags
from .commands import OUR_TRAIN_SCRIPT, STOCK_CONFIG, find_in_mmdet, run_script
from .harness import describe_machine

OURS, STOCK = "ours", "stock"
# Ours takes more steps, so that both sides are timed for several seconds.
IMAGE_COUNTS = {OURS: 2400, STOCK: 600}
MAX_WORKERS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tiny_coco = Path(os.environ.get("SWIN_DET_TEST_DATA", "data"), "tiny_coco")
    parser.add_argument("--data", type=Path, default=tiny_coco, help="a directory in COCO's layout")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[2, 8], metavar="SIZE")
    parser.add_argument("--steps", type=int, help="of each side, of which the second half is timed")
    flags.add_device(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    cases = {}
    with tempfile.TemporaryDirectory() as directory:
        data = Path(directory, "coco")
        write_coco_subset(arguments.data, data, max(IMAGE_COUNTS.values()) + 100, 4)
        for batch_size in arguments.batch_sizes:
            rows = {
                name: _time_command(name, data, batch_size, arguments) for name in (OURS, STOCK)
            }
            for name, row in rows.items():
                row["speed_over_stock"] = rows[STOCK]["seconds"] / row["seconds"]
                print(
                    f"batch {batch_size} {name:6}{1 / row['seconds']:8.2f} steps/s"
                    f"{row['speed_over_stock']:7.2f}×{row['peak_bytes'] / 1e6:8.0f} MB allocated"
                    f"{row['reserved_bytes'] / 1e6:8.0f} MB reserved",
                    flush=True,
                )
            cases[f"batch {batch_size}"] = rows
    return {"machine": describe_machine(arguments.device), "cases": cases}


def write_coco_subset(source: Path, destination: Path, train_count: int, val_count: int) -> None:
    """Link that many annotated images of each split, repeating them if there are fewer."""
    (destination / "annotations").mkdir(parents=True)
    for split, count in (("train2017", train_count), ("val2017", val_count)):
        name = f"annotations/instances_{split}.json"
        if not (source / name).is_file():
            raise SystemExit(f"{source} has no {name}: set --data.")
        content = json.loads((source / name).read_text())
        by_image: dict[int, list[dict]] = {}
        for annotation in content["annotations"]:
            by_image.setdefault(annotation["image_id"], []).append(annotation)
        annotated = [image for image in content["images"] if image["id"] in by_image]
        content.update(images=[], annotations=[])
        (destination / split).mkdir()
        for index, image in enumerate(itertools.islice(itertools.cycle(annotated), count), 1):
            link = destination / split / f"{index}_{image['file_name']}"
            link.symlink_to((source / split / image["file_name"]).resolve())
            content["images"].append(dict(image, id=index, file_name=link.name))
            for annotation in by_image[image["id"]]:
                number = len(content["annotations"]) + 1
                content["annotations"].append(dict(annotation, id=number, image_id=index))
        (destination / name).write_text(json.dumps(content))


def _time_command(
    name: str, data: Path, batch_size: int, arguments: argparse.Namespace
) -> dict[str, float]:
    """Both sides start from random weights, and use bfloat16 on a GPU."""
    label, is_cuda = f"{name}_batch_{batch_size}", arguments.device == "cuda"
    result_path, config_path = data.parent / f"{label}.json", data.parent / f"{label}.py"
    step_count = arguments.steps or IMAGE_COUNTS[name] // batch_size
    hook = dict(type="StepTimerHook", step_count=step_count, path=str(result_path))
    shared = dict(
        custom_imports=dict(imports=["swin_det", "benchmarks.timer_hook"]),
        custom_hooks=[hook],
        randomness=dict(seed=0),
        work_dir=str(data.parent / label),
    )
    if name == OURS:
        base = OUR_TRAIN_SCRIPT.parents[1] / "configs/mask_rcnn_swin_t.py"
        settings = dict(shared, _base_=str(base), model=dict(backbone=dict(pretrained=None)))
        settings["cuda_graphs"] = True
        config_path.write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()))
        script = OUR_TRAIN_SCRIPT
        options = [f"--data={data}", f"--batch-size={batch_size}", *(["--amp"] if is_cuda else [])]
    else:
        _build_stock_config(data, batch_size, is_cuda, shared).dump(str(config_path))
        script, options = find_in_mmdet("tools/train.py"), []
    run_script(script, [str(config_path), *options], arguments.json.parent / f"{label}.log")
    return json.loads(result_path.read_text())


def _build_stock_config(data: Path, batch_size: int, is_cuda: bool, shared: dict) -> Config:
    """MMDetection's recipe, with more loader workers than its two so that it never waits."""
    config = Config.fromfile(str(find_in_mmdet(STOCK_CONFIG)))
    config.merge_from_dict(shared)
    config.model.backbone.init_cfg = None
    worker_count = min(max((os.cpu_count() or 1) - 1, 1), MAX_WORKERS)
    config.train_dataloader.update(batch_size=batch_size, num_workers=worker_count)
    config.train_dataloader.dataset.data_root = str(data)
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    if is_cuda:
        config.optim_wrapper.update(type="AmpOptimWrapper", dtype="bfloat16")
    return config
