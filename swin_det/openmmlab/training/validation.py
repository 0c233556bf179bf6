"""Evaluating in tiles, and what a validation contributes to a checkpoint."""

from typing import Any

import torch
from mmengine.evaluator import Evaluator
from mmengine.structures import InstanceData

from swin_det.data.images import read_pixels
from swin_det.errors import ConfigError
from swin_det.evaluation import Evaluation
from swin_det.openmmlab.config.tiling import get_tile_size
from swin_det.openmmlab.config.tree import get_type_name, iter_config_dicts
from swin_det.openmmlab.inference import Batch, InferencePipeline
from swin_det.openmmlab.predictor import GPU_BATCH_SIZE, Predictor
from swin_det.structures.instances import Instances
from swin_det.structures.mask_tensor import MaskTensor
from swin_det.structures.masks import RLEMasks
from swin_det.structures.tiles import TileGrid


def install_tiled_step(runner: Any, stage: str) -> None:
    """Make the detector's `val_step` or `test_step` predict in tiles, if `tile_size` is set.

    The loader's resized pixels go unused: each image is read again, and tiled as `Detector` does.
    """
    if not (tile_size := get_tile_size(runner.cfg)):
        return
    model, loader = runner.detector, runner.cfg[f"{stage}_dataloader"]
    config = dict(test_dataloader=loader, pixel_format=runner.cfg.get("pixel_format"))
    batch_size = GPU_BATCH_SIZE if next(model.parameters()).is_cuda else 1
    step = getattr(model, f"{stage}_step")
    if any(get_type_name(node) == "TestTimeAug" for node in iter_config_dicts(loader)):
        raise ConfigError("--tta does not apply to tiles. Omit it, or set tile_size=0.")
    predictor = Predictor(model, InferencePipeline(config), step, batch_size)

    def predict_in_tiles(batch: Batch) -> list[Any]:
        for sample in batch["data_samples"]:
            height, width = sample.ori_shape
            pixels = read_pixels(sample.img_path, (width, height))[0]
            image = predictor.pipeline.pixel_format.convert(pixels, sample.img_path)
            instances, _ = predictor.predict_tiles(image, TileGrid((width, height), tile_size))
            sample.pred_instances = _to_instance_data(instances, height, width)
        return batch["data_samples"]

    setattr(model, f"{stage}_step", predict_in_tiles)


def _to_instance_data(instances: Instances, height: int, width: int) -> InstanceData:
    arrays = dict(bboxes=instances.boxes, scores=instances.scores, labels=instances.labels)
    result = InstanceData(**{name: torch.as_tensor(values) for name, values in arrays.items()})
    if instances.masks is not None:
        result.masks = MaskTensor(RLEMasks.from_rles(filter(None, instances.masks), height, width))
    return result


def find_evaluation(evaluator: Evaluator) -> Evaluation | None:
    """Return the last evaluation of a `SwinCocoMetric`. Only rank 0 has one."""
    evaluations = (getattr(metric, "evaluation", None) for metric in evaluator.metrics)
    return next(filter(None, evaluations), None)


def get_validation_meta(evaluator: Evaluator) -> dict[str, float]:
    """Return the `meta` entries for the weights that `evaluator` has just validated."""
    evaluation = find_evaluation(evaluator)
    point = evaluation.operating_point if evaluation else None
    return {"score_threshold": point.score_threshold} if point else {}
