"""Collating images and ground truth into one padded buffer, in a loader's worker process."""

import math
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from mmdet.structures import SampleList
from mmengine.dataset import pseudo_collate
from torch import Tensor
from torch.utils.data import get_worker_info

from swin_det.openmmlab.models.padding import pad_targets, stack_sizes
from swin_det.ops.cuda_graphs import PackedTensors

# Nearly every COCO batch fits these, so that the image size alone selects a graph.
MIN_INSTANCES, MIN_RUNS_PER_IMAGE = 128, 2**15


@dataclass(frozen=True)
class PackedImages:
    """A batch's `inputs`. It can be indexed like the list of (C, H, W) images that it replaces.

    `tensors` holds the (N, C, H, W) images, their (N, 2) extents, and then the fields of
    `PaddedTargets` for training or the (N, 2) image sizes for prediction.
    """

    tensors: PackedTensors
    shapes: tuple[tuple[int, int], ...]

    def pin_memory(self) -> "PackedImages":
        """Called by `DataLoader`."""
        return replace(self, tensors=replace(self.tensors, buffer=self.tensors.buffer.pin_memory()))

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> Tensor:
        height, width = self.shapes[index]
        return self.tensors.unpack()[0][index, :, :height, :width]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))


class _PickledByValue(list):
    """Torch would send each small tensor of the samples through a file descriptor of its own."""

    def __reduce__(self) -> tuple:
        return pickle.loads, (pickle.dumps(list(self)),)


@dataclass(frozen=True)
class BatchPacker:
    """A training loader's `collate_fn`, with the padding of the model's data preprocessor."""

    size_divisor: int
    with_masks: bool
    pads_masks: bool

    def __call__(self, items: Sequence[Any]) -> dict[str, Any]:
        batch = pseudo_collate(items)
        packed = self.pack(batch["inputs"], batch["data_samples"], with_targets=True)
        if packed is None:
            return batch
        samples = batch["data_samples"]
        in_worker = get_worker_info() is not None
        return dict(
            batch, inputs=packed, data_samples=_PickledByValue(samples) if in_worker else samples
        )

    def pack(self, images: Any, samples: SampleList, with_targets: bool) -> PackedImages | None:
        """Return the packed batch, or None if it is not CPU images with paddable ground truth.

        It sets each sample's `pad_shape` and `batch_input_shape`, as the preprocessor does.
        """
        if not all(isinstance(x, Tensor) and x.is_cpu and x.ndim == 3 for x in images):
            return None
        if len({(len(x), x.dtype) for x in images}) != 1:
            return None
        shapes = tuple((x.shape[1], x.shape[2]) for x in images)
        padded_shapes = [
            tuple(math.ceil(side / self.size_divisor) * self.size_divisor for side in shape)
            for shape in shapes
        ]
        batch_shape = tuple(map(max, zip(*padded_shapes, strict=True)))
        for sample, padded_shape in zip(samples, padded_shapes, strict=True):
            sample.set_metainfo({"batch_input_shape": batch_shape, "pad_shape": padded_shape})
        fields: Sequence[Tensor | None] | None
        if with_targets:
            fields = self._pad_targets(samples, batch_shape)
        else:
            fields = [stack_sizes([sample.img_shape for sample in samples], "cpu")]
        if fields is None:
            return None
        fields = [stack_sizes(shapes, "cpu"), *fields]
        template = images[0].new_empty(len(images), len(images[0]), *batch_shape, device="meta")
        tensors = PackedTensors.allocate([template, *fields], _allocate_buffer)
        batch, *destinations = tensors.unpack()
        # NumPy copies on this thread, where torch would wake its thread pool.
        for destination, image, (height, width) in zip(batch.numpy(), images, shapes, strict=True):
            destination[:, :height, :width] = image.numpy()
        for destination, field in zip(destinations, fields, strict=True):
            if field is not None:
                destination.numpy()[...] = field.numpy()
        return PackedImages(tensors, shapes)

    def _pad_targets(
        self, samples: SampleList, batch_shape: tuple[int, ...]
    ) -> Sequence[Tensor | None] | None:
        min_runs = MIN_RUNS_PER_IMAGE * len(samples)
        targets = pad_targets(samples, self.with_masks, MIN_INSTANCES, min_runs)
        if targets is not None and self.with_masks and self.pads_masks:
            return targets._replace(mask_sizes=stack_sizes([batch_shape] * len(samples), "cpu"))
        return targets


def _allocate_buffer(byte_count: int) -> Tensor:
    """Uninitialized: `normalize_images` overwrites the padding."""
    is_pinned = get_worker_info() is None and torch.cuda.is_initialized()
    return torch.empty(byte_count, dtype=torch.uint8, pin_memory=is_pinned)
