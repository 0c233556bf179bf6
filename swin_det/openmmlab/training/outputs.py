"""A run's outputs other than checkpoints: its settings, metrics.json, report and drawings."""

import json
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook

from swin_det.data import read_image
from swin_det.errors import ConfigError
from swin_det.evaluation.coco_metrics import Evaluation
from swin_det.openmmlab.config import data, image_size, schedule, tiling
from swin_det.openmmlab.config.tree import ConfigNode, as_list, get_by_path, get_type_name
from swin_det.openmmlab.datasets import to_instances
from swin_det.openmmlab.training.checkpoint_hook import SwinCheckpointHook
from swin_det.openmmlab.training.hooks import HISTORY_KEY
from swin_det.openmmlab.training.plan import RunPlan
from swin_det.openmmlab.training.runner import SwinRunner
from swin_det.openmmlab.training.validation import find_evaluation
from swin_det.utils.files import write_atomically
from swin_det.utils.formatting import format_list
from swin_det.visualization import DEFAULT_DRAW_THRESHOLD, draw_instances
from swin_det.visualization.report import write_report
from swin_det.visualization.tables import format_operating_point

METRICS_FILE = "metrics.json"
DRAWING_SUFFIXES = (".jpg", ".jpeg", ".png")
MAX_LISTED_CLASSES = 8


@dataclass
class RunResult:
    """What `swin_det.train` and `swin_det.test` return.

    Attributes:
        work_dir: The output directory.
        metrics: The last evaluation's metrics, such as `coco/bbox_mAP`.
        split: The split that they were computed on.
        checkpoint: The last checkpoint of training, or the tested one.
        best_checkpoints: The score of each `best_*.pth`. Only rank 0 has them.
        evaluation: The per-class results of `SwinCocoMetric`. Only rank 0 has them.
        report: The HTML report. Only rank 0 has it.
        signal_number: The signal that stopped training early, or 0.
        rank: The rank of this process.
    """

    work_dir: Path
    metrics: dict[str, float] = field(default_factory=dict)
    split: str = "val"
    checkpoint: Path | None = None
    best_checkpoints: dict[Path, float] = field(default_factory=dict)
    evaluation: Evaluation | None = field(default=None, repr=False)
    report: Path | None = None
    signal_number: int = 0
    rank: int = 0


class ResultHook(Hook):
    """Keeps a `RunResult` and metrics.json up to date, and writes the report at the end."""

    priority = "LOWEST"

    def __init__(self, runner: SwinRunner, settings: Mapping[str, str]) -> None:
        plan = runner.plan
        self.result = RunResult(
            plan.work_dir, {}, plan.split, plan.checkpoint_path, rank=runner.rank
        )
        self._settings = settings

    def after_val_epoch(self, runner: SwinRunner, metrics: Any = None) -> None:
        self.update_checkpoints(runner)
        self._write_metrics(metrics, runner.val_evaluator)

    def after_test_epoch(self, runner: SwinRunner, metrics: Any = None) -> None:
        self._write_metrics(metrics, runner.test_evaluator)
        self._write_report(runner, "test_report.html")

    def after_train(self, runner: SwinRunner) -> None:
        self.update_checkpoints(runner)
        self._write_report(runner, "report.html")

    def update_checkpoints(self, runner: SwinRunner) -> None:
        """Copy the checkpoint hook's last and best checkpoints into the result."""
        for hook in runner.hooks:
            if isinstance(hook, SwinCheckpointHook) and hook.last_ckpt:
                self.result.checkpoint = Path(hook.last_ckpt)
                self.result.best_checkpoints = {path: score for score, path in hook.best.values()}

    def _write_metrics(self, metrics: Mapping[str, Any], evaluator: Evaluator) -> None:
        result = self.result
        result.metrics = {k: float(v) for k, v in metrics.items() if isinstance(v, numbers.Real)}
        result.evaluation = find_evaluation(evaluator)
        if not (result.metrics and is_main_process()):
            return
        content: dict[str, Any] = dict(result.metrics)
        content.update(result.evaluation.get_settings() if result.evaluation else {})
        if point := result.evaluation and result.evaluation.operating_point:
            content["best_f1"] = asdict(point)
        content.update(checkpoint=result.checkpoint and str(result.checkpoint), split=result.split)
        with write_atomically(result.work_dir / METRICS_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(content, indent=2) + "\n")

    def _write_report(self, runner: SwinRunner, name: str) -> None:
        result, history = self.result, runner.message_hub.get_info(HISTORY_KEY, [])
        if is_main_process() and (result.evaluation or history):
            metadata = {**self._settings, **format_result_paths(result)}
            title = Path(runner.plan.config_path or "config").stem
            path, evaluation = result.work_dir / name, result.evaluation
            write_report(
                path, title=title, metadata=metadata, history=history, evaluation=evaluation
            )
            result.report = path


def format_result_paths(result: RunResult) -> dict[str, str]:
    """Return the result's split, score threshold and files as labeled text."""
    best = ", ".join(f"{path} ({score:.3f})" for path, score in result.best_checkpoints.items())
    split = result.split if result.metrics else None
    point = result.evaluation and result.evaluation.operating_point
    values = dict(
        Split=split,
        Threshold=point and format_operating_point(point),
        Checkpoint=result.checkpoint,
        Best=best,
        Report=result.report,
    )
    return {label: str(value) for label, value in values.items() if value}


def format_run_settings(plan: RunPlan, image_count: int) -> dict[str, str]:
    """Return the labeled settings that the console, the log and the report show."""
    config, hardware = plan.config, plan.hardware
    backbone = get_by_path(config, "model.backbone") or {}
    backbone_name = backbone.get("arch") or get_type_name(backbone)
    if backbone.get("frozen_stages", -1) >= 0:
        backbone_name += f" (frozen_stages={backbone['frozen_stages']})"
    ranks = f" × {hardware.world_size} ranks" if hardware.world_size > 1 else ""
    precision = get_by_path(config, "optim_wrapper.dtype") or "float32"
    settings = {
        "Model": f"{get_type_name(config['model'])} on {backbone_name}",
        "Data": _format_data(config, image_count),
        "Device": f"{hardware.device}{ranks}, {precision}",
    }
    if config.get("train_cfg"):
        if initial_weights := config.get("initial_weights"):
            settings["Weights"] = str(initial_weights)
        settings["Schedule"] = _format_schedule(config)
        settings["Batch"] = _format_batch(config, hardware.world_size)
    return {**settings, "Work dir": str(plan.work_dir)}


def format_fields(fields: Mapping[str, str]) -> str:
    """Return one line for each label and its text, in two aligned columns."""
    width = max(map(len, fields), default=0)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in fields.items())


def _format_data(config: ConfigNode, image_count: int) -> str:
    text = f"{image_count:,} images"
    if tile_size := tiling.get_tile_size(config):
        text = f"{image_count:,} crops" if config.get("train_cfg") else f"{text} in tiles"
        text += f" of {tile_size}×{tile_size} pixels,"
    if resize := image_size.find_test_resize(config):
        sides = sorted(set(as_list(resize["scale"])), reverse=True)
        text += f" resized to {'×'.join(map(str, sides))} pixels"
    if classes := data.get_config_classes(config):
        noun = "classes" if len(classes) > 1 else "class"
        text += f"; {len(classes)} {noun}: {format_list(classes, MAX_LISTED_CLASSES)}"
    return text


def _format_schedule(config: ConfigNode) -> str:
    loop = config["train_cfg"]
    unit = "step" if "max_iters" in loop else "epoch"
    length = loop.get("max_iters") or loop["max_epochs"]
    text = f"{length:,} {unit}s" if length > 1 else f"1 {unit}"
    if config.get("val_dataloader") and "val_interval" in loop:
        text += f", validation every {loop['val_interval']:,}"
    return f"{text}, seed {get_by_path(config, 'randomness.seed')}"


def _format_batch(config: ConfigNode, world_size: int) -> str:
    batch_size = config["train_dataloader"]["batch_size"]
    text = f"batch size {batch_size}"
    if (effective_size := schedule.get_effective_batch_size(config, world_size)) != batch_size:
        text += f" ({effective_size} images an update)"
    if (lr := get_by_path(config, "optim_wrapper.optimizer.lr")) is not None:
        text += f", learning rate {lr:.3g}"
    return text


class DrawingHook(Hook):
    """Draws each test image's detections into `output_directory`, under the image's own name."""

    def __init__(
        self,
        output_directory: Path,
        image_directories: Sequence[Path],
        score_threshold: float | None,
    ) -> None:
        self._threshold = DEFAULT_DRAW_THRESHOLD if score_threshold is None else score_threshold
        self._output_directory = output_directory.resolve()
        self._image_directories = [directory.resolve() for directory in image_directories]
        if any(map(self._output_directory.is_relative_to, self._image_directories)):
            raise ConfigError(
                f"--show-dir {output_directory} is among the dataset's images. Choose another."
            )

    def after_test_iter(
        self, runner: SwinRunner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        classes = runner.test_dataloader.dataset.metainfo["classes"]
        for sample in outputs:
            height, width = sample.ori_shape
            pixels = read_image(sample.img_path, (width, height))
            instances = to_instances(sample.pred_instances)
            path = self._get_output_path(Path(sample.img_path).resolve(), sample.img_id)
            path.parent.mkdir(parents=True, exist_ok=True)
            draw_instances(pixels, instances, classes, score_threshold=self._threshold).save(path)

    def _get_output_path(self, image: Path, image_id: object) -> Path:
        root = next(filter(image.is_relative_to, self._image_directories), None)
        # Images outside the dataset's directories can share a name.
        name = image.relative_to(root) if root else Path(Path(f"{image_id}_{image.name}").name)
        if name.suffix.lower() not in DRAWING_SUFFIXES:
            name = name.with_name(f"{name.name}.jpg")
        path = self._output_directory / name
        if any(map(path.is_relative_to, self._image_directories)):
            raise ConfigError(f"Drawing {path} would write among the dataset's images.")
        return path
