"""Whole detectors beside stock mmdet: inference and a training step on COCO, and a fine-tune."""

import argparse
import itertools
import math
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from swin_det.cli.heap import disable_heap_trimming
from swin_det.openmmlab.config.load import load_config

from . import finetune, flags
from .harness import Bench, describe_machine
from .stock import build_stock_config

# Our commands let glibc keep its heap. A program that only imports swin_det does not.
OURS, LIBRARY, STOCK = "ours", "ours, default allocator", "stock"
BATCH_COUNT = 6


@dataclass(frozen=True)
class Job:
    config: str
    data: Path
    size: str
    device: str
    amp: bool
    batch_size: int
    weights: Path

    @property
    def calls_per_step(self) -> int:
        return BATCH_COUNT if self.device == "cuda" else 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tiny_coco = Path(os.environ.get("SWIN_DET_TEST_DATA", "data"), "tiny_coco")
    parser.add_argument("--config", default="mask_rcnn_swin_t.py", help="any Swin V1 config")
    parser.add_argument("--data", type=Path, default=tiny_coco, help="a directory in COCO's layout")
    parser.add_argument("--checkpoint", help="trained weights; otherwise seeded random ones")
    parser.add_argument(
        "--size",
        type=_parse_size,
        default="800x1216",
        help="HEIGHTxWIDTH, or mixed for the recipe's",
    )
    parser.add_argument(
        "--cases",
        nargs="*",
        choices=[*CASES, "finetune"],
        default=list(CASES),
        help="all but finetune by default",
    )
    parser.add_argument("--batch-size", type=int, default=2, help="of the training step")
    flags.add_device(parser)
    parser.add_argument("--amp", action="store_true", help="autocast on both sides")
    flags.add_repeats(parser, 5)
    parser.add_argument(
        "--default-allocator",
        action="store_true",
        help="add ours without the commands' heap setting",
    )
    finetune.add_arguments(parser)


def _parse_size(text: str) -> str:
    if not re.fullmatch(r"[1-9]\d*x[1-9]\d*|mixed", text):
        raise argparse.ArgumentTypeError(f"{text!r} is neither HEIGHTxWIDTH nor mixed")
    return text


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    cases = _compare_steps(arguments) if CASES.keys() & arguments.cases else {}
    if "finetune" in arguments.cases:
        cases["finetune"] = _compare_with_stock("finetune", finetune.compare(arguments))
    settings = {
        key: getattr(arguments, key)
        for key in ("config", "checkpoint", "size", "amp", "batch_size")
    }
    return {"machine": describe_machine(arguments.device), **settings, "cases": cases}


def _compare_steps(arguments: argparse.Namespace) -> dict[str, Any]:
    if not (arguments.data / "annotations/instances_train2017.json").is_file():
        raise SystemExit(
            f"{arguments.data} has no annotations/instances_train2017.json: set --data."
        )
    names = [OURS, *[LIBRARY] * arguments.default_allocator, STOCK]
    cases = {}
    with tempfile.TemporaryDirectory() as directory, Bench(arguments.device) as bench:
        job = Job(
            arguments.config,
            arguments.data,
            arguments.size,
            arguments.device,
            arguments.amp,
            arguments.batch_size,
            Path(directory, "weights.pth"),
        )
        bench.call(OURS, write_weights, job.config, job.weights, arguments.checkpoint)
        for case in filter(CASES.get, arguments.cases):
            contenders = {name: partial(CASES[case], name, job) for name in names}
            profiled = names if job.device == "cuda" else ()
            measured = bench.compare(contenders, arguments.repeats, _check_agreement, profiled)
            rows = {
                name: {
                    "seconds": m.seconds / job.calls_per_step,
                    "samples": [sample / job.calls_per_step for sample in m.samples],
                    "peak_bytes": m.peak_bytes,
                    **{
                        key: value / job.calls_per_step
                        for key, value in (m.profile._asdict() if m.profile else {}).items()
                    },
                }
                for name, m in measured.items()
            }
            cases[case] = _compare_with_stock(case, rows)
    return cases


def _build_training_step(name: str, job: Job) -> Callable[[], dict[str, Any]]:
    """One batch through preprocessing, the losses, backward and AdamW."""
    from mmengine.optim import OptimWrapper

    from swin_det.openmmlab.training import SwinAmpOptimWrapper

    model, batches = _load_model(name, job).train(), _load_batches(name, job, job.batch_size)
    # So low a learning rate keeps every contender's weights, and with them its work, the same.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-9, fused=(name != STOCK) or None)
    wrapper = (SwinAmpOptimWrapper if job.amp else OptimWrapper)(optimizer=optimizer)
    if name != STOCK and job.device == "cuda":
        packer = _enable_graphs(model).get_packer()
        for batch in batches:  # The work of a loader's worker.
            batch["inputs"] = packer.pack(batch["inputs"], batch["data_samples"], True)
    return _repeat_on_gpu(job, batches, lambda batch: model.train_step(batch, wrapper))


def _build_inference_step(name: str, job: Job) -> Callable[[], dict[str, Any]]:
    """One image through preprocessing and the model, to masks of the original's size."""
    model, batches = _load_model(name, job).eval(), _load_batches(name, job, 1)
    if name != STOCK and job.device == "cuda":
        _enable_graphs(model)
    elif job.amp:
        from swin_det.openmmlab.autocast import keep_geometry_in_float32

        keep_geometry_in_float32(model)

    def predict(batch: dict) -> dict[str, Any]:
        with torch.no_grad(), torch.autocast(job.device, torch.bfloat16, enabled=job.amp):
            instances = model.test_step(batch)[0].pred_instances
        return {"detections": len(instances), "scores": instances.scores.sum()}

    return _repeat_on_gpu(job, batches, predict)


def _enable_graphs(model: Any) -> Any:
    from swin_det.openmmlab.models.graph_steps import install_graph_steps

    return install_graph_steps(model)


def _repeat_on_gpu(job: Job, batches: list[dict], function: Callable[[dict], dict]) -> Callable:
    """Return the timed step: the next batch on a CPU, and every batch on a GPU."""
    cycle = itertools.cycle(batches)

    def step() -> dict[str, Any]:
        torch.manual_seed(0)
        for batch in itertools.islice(cycle, job.calls_per_step):
            values = function(dict(batch))
        return {key: torch.as_tensor(value).detach() for key, value in values.items()}

    if job.device == "cuda":  # A shape is captured when it recurs.
        step(), step()
    return step


CASES = {"inference": _build_inference_step, "train": _build_training_step}


def _build_model(name: str, stock: bool) -> Any:
    from mmdet.registry import MODELS
    from mmengine.config import ConfigDict
    from mmengine.logging import MMLogger
    from mmengine.model import revert_sync_batchnorm
    from mmengine.registry import init_default_scope

    init_default_scope("mmdet")
    MMLogger.get_instance("benchmark").setLevel("WARNING")  # It would list every parameter.
    config = load_config(name).model
    config.backbone.pretrained = None
    return revert_sync_batchnorm(
        MODELS.build(ConfigDict(build_stock_config(config)) if stock else config)
    )


def write_weights(config: str, path: Path, checkpoint: str | None = None) -> None:
    """Save a checkpoint's weights, or seeded random ones that detect plenty."""
    from swin_det.checkpoint import load_detector

    torch.manual_seed(0)
    model = _build_model(config, stock=False)
    if checkpoint:
        load_detector(model, checkpoint, finetune=False)
    else:
        model.init_weights()
        for key, module in model.named_modules():
            if key.endswith(("fc_cls", "retina_cls")):
                # An untrained classifier is too uncertain to detect anything.
                module.weight.data *= 5
    torch.save(model.state_dict(), path)


def _load_model(name: str, job: Job) -> Any:
    if name == OURS:
        disable_heap_trimming()
    model = _build_model(job.config, stock=name == STOCK)
    model.load_state_dict(torch.load(job.weights))
    return model.to(job.device)


def _load_batches(name: str, job: Job, batch_size: int) -> list[dict]:
    from mmdet.datasets import CocoDataset
    from mmengine.dataset import pseudo_collate

    from swin_det.openmmlab.datasets.masks import to_compact_masks

    mixed = job.size == "mixed"
    scale = (1333, 800) if mixed else tuple(int(side) for side in job.size.split("x"))[::-1]
    dataset = CocoDataset(
        data_root=str(job.data),
        ann_file="annotations/instances_train2017.json",
        data_prefix={"img": "train2017"},
        filter_cfg={"filter_empty_gt": True},
        pipeline=[
            {"type": "LoadImageFromFile"},
            {"type": "LoadAnnotations", "with_mask": True},
            {"type": "Resize", "scale": scale, "keep_ratio": mixed},
            {"type": "PackDetInputs"},
        ],
    )
    items = [dataset[index % len(dataset)] for index in range(BATCH_COUNT * batch_size)]
    for gt in (item["data_samples"].gt_instances for item in items if name != STOCK):
        gt.masks = to_compact_masks(gt.masks)
    return [pseudo_collate(items[i : i + batch_size]) for i in range(0, len(items), batch_size)]


def _check_agreement(outputs: dict[str, dict[str, float]]) -> None:
    """Compare loosely, because the two sides draw different samples. The tests compare closely."""
    for name, values in outputs.items():
        print(f"{name}: " + ", ".join(f"{key} {value:.7g}" for key, value in values.items()))
        key = "loss" if "loss" in values else "scores"
        if not math.isclose(values[key], outputs[STOCK][key], rel_tol=0.1):
            raise SystemExit(f"{name} and stock give different results: not timed.")


def _compare_with_stock(case: str, rows: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The rows with their ratios to stock's, printed too."""
    print(f"{case:28}{'seconds':>9}{'speed':>8}{'peak MB':>9}{'of stock':>10}")
    for name, row in rows.items():
        row["speed_over_stock"] = rows[STOCK]["seconds"] / row["seconds"]
        row["peak_over_stock"] = row["peak_bytes"] / rows[STOCK]["peak_bytes"]
        print(
            f"  {name:26}{row['seconds']:9.4f}{row['speed_over_stock']:7.2f}×"
            f"{row['peak_bytes'] / 1e6:9.0f}{row['peak_over_stock']:10.2f}",
            *(f"  {key} {value:.3f}" for key, value in row.items() if key.endswith(" AP")),
            flush=True,
        )
    return rows
