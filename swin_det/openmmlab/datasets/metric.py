"""A replacement for MMDetection's `CocoMetric` that uses `swin_det.evaluation`."""

import json
import logging
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric
from torch import Tensor

from swin_det.data import Annotations, read_annotations
from swin_det.data.annotations import normalize_id
from swin_det.data.json_files import pause_gc
from swin_det.errors import ConfigError, DatasetError, format_suggestion
from swin_det.evaluation import Evaluation, GroundTruth, Predictions, evaluate
from swin_det.evaluation.coco_metrics import METRIC_TYPES, get_metric_names
from swin_det.openmmlab.datasets.dataset import get_split_source
from swin_det.structures.instances import Instances
from swin_det.structures.mask_tensor import to_rle_masks
from swin_det.utils.files import write_atomically
from swin_det.visualization.tables import build_class_table, render_plain_text

logger = logging.getLogger(__name__)

_MMDET_MAX_DETS = (100, 300, 1000)
_MAX_PENDING_IMAGES = 4  # bounds the memory of full-size masks that wait to be encoded


def to_instances(predictions: Any) -> Instances:
    """Convert `pred_instances`, or its dict, with masks as a tensor or as a list of RLEs."""
    masks = predictions.get("masks")
    if masks is not None and not isinstance(masks, list):
        masks = to_rle_masks(masks).to_rles()
    boxes, scores, mask_scores = (
        predictions[key].detach().float().cpu().numpy() if key in predictions else None
        for key in ("bboxes", "scores", "mask_scores")
    )
    labels = predictions["labels"].cpu().numpy()
    assert boxes is not None
    return Instances(boxes, labels, scores, masks, mask_scores=mask_scores)


@dataclass(frozen=True)
class _ImageResult:
    image_id: int | str
    path: str | None
    size: tuple[int, int]
    instances: Instances


@METRICS.register_module()
class SwinCocoMetric(BaseMetric):
    """Takes `CocoMetric`'s arguments, and returns its keys, unrounded, for the processed images.

    `proposal_nums` depends on the annotations unless it is set. `sort_categories` and `use_mp_eval`
    have no effect. `ann_format`, `subset` and `data_prefix` are as in `SwinCocoDataset`.

    Attributes:
        evaluation: The last evaluation, on rank 0.
    """

    default_prefix = "coco"

    def __init__(
        self,
        ann_file: str | None = None,
        metric: str | Sequence[str] = "bbox",
        classwise: bool = False,
        proposal_nums: Sequence[int] | None = None,
        iou_thrs: Sequence[float] | None = None,
        metric_items: Sequence[str] | None = None,
        format_only: bool = False,
        outfile_prefix: str | None = None,
        backend_args: dict[str, Any] | None = None,
        collect_device: str = "cpu",
        prefix: str | None = None,
        sort_categories: bool = False,
        use_mp_eval: bool = False,
        ann_format: str = "coco",
        subset: str | None = None,
        data_prefix: dict[str, str] | None = None,
    ) -> None:
        # mmengine's "gpu" gathers through the process group, gloo included. Its "cpu" needs a
        # directory that all machines share.
        super().__init__(collect_device="gpu", prefix=prefix)
        if ann_file is None or backend_args:
            raise ConfigError("SwinCocoMetric needs a local ann_file. Else use type='CocoMetric'.")
        if format_only and outfile_prefix is None:
            raise ConfigError("format_only needs an outfile_prefix to write the results to.")
        self.metrics = [metric] if isinstance(metric, str) else list(metric)
        _check_choices(self.metrics, METRIC_TYPES, "metric")
        _check_choices(
            metric_items or (), get_metric_names(proposal_nums or _MMDET_MAX_DETS), "item"
        )
        self.ann_file, self.classwise, self.metric_items = ann_file, classwise, metric_items
        self.proposal_nums, self.iou_thrs = proposal_nums, iou_thrs
        self.format_only, self.outfile_prefix = format_only, outfile_prefix
        self.evaluation: Evaluation | None = None
        self._source = get_split_source(
            dict(ann_file=ann_file, ann_format=ann_format, subset=subset, data_prefix=data_prefix)
        )
        self._annotations: Annotations | None = None
        self._encoder: ThreadPoolExecutor | None = None

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        """Copy predictions to the CPU, and encode their masks on a background thread."""
        self._encoder = self._encoder or ThreadPoolExecutor(1, "SwinCocoMetric")
        for sample in data_samples:
            # Device memory is read on this thread, because the next batch may overwrite it.
            predictions = {
                key: value.to("cpu", copy=key != "masks") if isinstance(value, Tensor) else value
                for key, value in sample["pred_instances"].items()
            }
            image = sample["img_id"], sample.get("img_path"), tuple(sample["ori_shape"][::-1])
            self.results.append(self._encoder.submit(_encode_result, *image, predictions))
            if len(self.results) > _MAX_PENDING_IMAGES:
                self.results[-1 - _MAX_PENDING_IMAGES].result()

    def evaluate(self, size: int) -> dict[str, float]:
        if self._encoder is not None:
            self._encoder.shutdown()
            self._encoder = None
        self.results[:] = map(Future.result, self.results)
        # Images that a sampler repeats are identified by id, instead of by a position past `size`.
        return super().evaluate(sys.maxsize)

    def compute_metrics(self, results: list[_ImageResult]) -> dict[str, float]:
        annotations = self._annotations = self._annotations or read_annotations(self._source)
        classes = (self.dataset_meta or {}).get("classes") or annotations.categories.names
        results_by_row = _index_by_row(results, annotations)
        with pause_gc():
            if self.outfile_prefix is not None:
                self._write_results(list(results_by_row.values()), classes, annotations)
            if self.format_only or not len(annotations.instances):
                return {}
            evaluation = self.evaluation = self._evaluate(results_by_row, classes, annotations)
        metrics = evaluation.get_metrics(self.metric_items)
        metric_types = [name for name in evaluation.stats if name != "proposal"]
        if self.classwise and metric_types:
            logger.info("AP by class:\n%s", render_plain_text(build_class_table(evaluation)))
            for row in evaluation.get_class_rows():
                metrics[f"{row['name']}_precision"] = float(row[f"{metric_types[-1]}_mAP"])
        return metrics

    def _evaluate(
        self, results: dict[int, _ImageResult], classes: Sequence[str], annotations: Annotations
    ) -> Evaluation:
        sizes = np.array([result.size for result in results.values()], int).reshape(-1, 2)
        ground_truth = GroundTruth(annotations, classes, np.array(list(results), int), sizes)
        predictions = Predictions.from_instances({r: item.instances for r, item in results.items()})
        metric_types = [name for name in self.metrics if name != "segm" or ground_truth.has_masks]
        if "segm" in metric_types and not predictions.has_mask.all():
            raise ConfigError("the model predicts no masks. Remove 'segm' from the metric.")
        max_dets = self.proposal_nums
        if max_dets is None and (self.metric_items or "proposal" in metric_types):
            max_dets = _MMDET_MAX_DETS
        evaluation = evaluate(
            ground_truth, predictions, metric_types, max_dets=max_dets, iou_thresholds=self.iou_thrs
        )
        paths = {row: result.path for row, result in results.items() if result.path}
        return replace(evaluation, image_paths=paths)

    def _write_results(
        self, results: list[_ImageResult], classes: Sequence[str], annotations: Annotations
    ) -> None:
        """Write `CocoMetric`'s two files: boxes only, and masks with their own scores."""
        ids = annotations.categories.get_ids(classes)
        if not annotations.categories.names:
            ids = (self.dataset_meta or {}).get("category_ids") or ids
        entries_by_type: dict[str, list[dict[str, Any]]] = {"bbox": []}
        for result in results:
            instances = result.instances
            variants = {"bbox": replace(instances, masks=None)}
            if instances.masks is not None:
                has_own_scores = instances.mask_scores is not None
                scores = instances.mask_scores if has_own_scores else instances.scores
                variants["segm"] = replace(instances, scores=scores)
            for metric_type, variant in variants.items():
                entries = variant.to_coco(ids, image_id=result.image_id)
                for entry, label in zip(entries, instances.labels.tolist(), strict=True):
                    if ids[label] not in annotations.categories.ids:
                        entry["category_name"] = classes[label]
                entries_by_type.setdefault(metric_type, []).extend(entries)
        for metric_type, entries in entries_by_type.items():
            path = Path(f"{self.outfile_prefix}.{metric_type}.json")
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps(entries))
            logger.info("Wrote %s", path)


def _encode_result(
    image_id: int | str, path: str | None, size: tuple[int, int], predictions: dict[str, Any]
) -> _ImageResult:
    return _ImageResult(image_id, path, size, to_instances(predictions))


def _check_choices(names: Sequence[str], choices: Sequence[str], option: str) -> None:
    for name in names:
        if name not in choices:
            raise ConfigError(
                f"SwinCocoMetric has no {option} {name!r}. {format_suggestion(name, choices)}"
            )


def _index_by_row(results: list[_ImageResult], annotations: Annotations) -> dict[int, _ImageResult]:
    rows_by_id = annotations.images.get_rows_by_id()
    results_by_row: dict[int, _ImageResult] = {}
    for result in results:
        if (row := rows_by_id.get(normalize_id(result.image_id))) is None:
            raise DatasetError(
                f"{annotations.path} has no image with id {result.image_id!r}. "
                "Give the evaluator the same ann_file as its dataset."
            )
        results_by_row.setdefault(row, result)
    return results_by_row
