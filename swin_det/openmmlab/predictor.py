"""Running a model on images and on tiles, with limits that grow for a crowded input."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from swin_det.openmmlab.datasets import to_instances
from swin_det.openmmlab.inference import Batch, InferencePipeline
from swin_det.openmmlab.limits import get_instance_capacity, multiply_limits
from swin_det.openmmlab.models.roi_heads import MASK_REGION_KEY
from swin_det.structures.instances import Instances
from swin_det.structures.tiles import TileGrid, merge_tiles
from swin_det.utils.concurrency import iter_batches, map_in_threads

Outputs = dict[str, Any]  # the fields of `pred_instances`, on the CPU

CONFIDENT_SCORE = 0.5
GPU_BATCH_SIZE = 4

_GROWTH_FACTORS = (4, 16, 64, 256)
_MIN_OBJECT_GAIN = 1.01


@dataclass
class Predictor:
    """Runs `model` from one thread, under the caller's grad mode and autocast.

    Attributes:
        model: An MMDetection detector in evaluation mode.
        pipeline: Its test pipeline, which prepares each tile as it would an image.
        step: The model's `test_step`, which may replay a CUDA graph.
        batch_size: The number of tiles that share a forward pass.
        grows_limits: Whether to repeat an input that saturates the limits, with higher ones.
        confident_score: The score from which a detection counts as an object.
    """

    model: Any
    pipeline: InferencePipeline
    step: Callable[[Batch], list[Any]]
    batch_size: int = 1
    grows_limits: bool = True
    confident_score: float = CONFIDENT_SCORE

    def predict(self, inputs: Sequence[Batch]) -> list[tuple[Outputs, bool]]:
        """Run inputs of one shape as a batch.

        Returns:
            For each input, its outputs, and whether it saturates even the highest limits.
        """
        batch = {key: [value for item in inputs for value in item[key]] for key in inputs[0]}
        outputs = map(_copy_to_cpu, self.step(batch))
        return [self._grow_limits(*pair) for pair in zip(inputs, outputs, strict=True)]

    def predict_regions(
        self, image: np.ndarray, regions: np.ndarray, mask_regions: np.ndarray
    ) -> Iterator[tuple[Instances, bool]]:
        """Like `predict`, for xyxy `regions` of one size in the result of `pipeline.convert`.

        The instances are in each region's pixels. One that is centered outside the matching box of
        `mask_regions`, in the image's pixels, may get an empty mask.
        """

        def prepare_region(index: int) -> Batch:
            left, top, right, bottom = regions[index]
            batch = self.pipeline.prepare(image[top:bottom, left:right])
            mask_region = (mask_regions[index] - (left, top, left, top)).tolist()
            if "scale_factor" in (sample := batch["data_samples"][0]):
                sample.set_metainfo({MASK_REGION_KEY: mask_region})
            return batch

        prepared = map_in_threads(prepare_region, range(len(regions)), 1)
        for inputs in iter_batches(prepared, self.batch_size):
            for outputs, is_saturated in self.predict(inputs):
                yield to_instances(outputs), is_saturated

    def predict_tiles(self, image: np.ndarray, grid: TileGrid) -> tuple[Instances, bool]:
        """Return the merged detections of all tiles, and whether any saturates the limits."""
        mask_regions = grid.owned_regions + np.array([-1, -1, 1, 1])  # a pixel for rounding
        instances, flags = zip(*self.predict_regions(image, grid.boxes, mask_regions), strict=True)
        return merge_tiles(grid, instances), any(flags)

    def _grow_limits(self, batch: Batch, outputs: Outputs) -> tuple[Outputs, bool]:
        capacity = get_instance_capacity(self.model)
        if not (self.grows_limits and self._count_objects(outputs) > capacity):
            return outputs, False
        # The class's method runs eagerly, so CUDA graphs never see other limits.
        eager_step = partial(type(self.model).test_step, self.model)
        for factor in _GROWTH_FACTORS:
            with multiply_limits(self.model, factor):
                previous_capacity, capacity = capacity, get_instance_capacity(self.model)
                if capacity == previous_capacity:
                    break
                grown = _copy_to_cpu(eager_step(batch)[0])
            # Proposals beyond those that find objects only add worse boxes for NMS to choose from.
            if self._count_objects(grown) <= _MIN_OBJECT_GAIN * self._count_objects(outputs):
                return outputs, False
            outputs = grown
            if self._count_objects(outputs) <= capacity:
                return outputs, False
        return outputs, True

    def _count_objects(self, outputs: Outputs) -> int:
        return int((outputs["scores"] >= self.confident_score).sum())


def _copy_to_cpu(data_sample: Any) -> Outputs:
    """Copy on the model's thread, so that no other thread uses the device."""
    return {name: value.cpu() for name, value in data_sample.pred_instances.items()}
