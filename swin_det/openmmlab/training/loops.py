"""Training loops that resume at any step, and evaluation loops that never pad an image for another.

Every random draw is a function of the seed, the rank and the step. Resuming therefore needs no
saved generator state, and a run does not depend on its number of loader workers.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmengine.dist import get_rank
from mmengine.registry import DATA_SAMPLERS
from mmengine.runner import (
    BaseLoop,
    EpochBasedTrainLoop,
    IterBasedTrainLoop,
    Runner,
    TestLoop,
    ValLoop,
)
from torch.utils.data import BatchSampler, Sampler

from swin_det.openmmlab.training.validation import install_tiled_step

# These separate the random streams of data augmentation and of the model.
_DATA_STREAM, _MODEL_STREAM = 1, 2


def seed_generators(*key: int) -> int:
    """Seed Python's, NumPy's and PyTorch's CPU generators from `key`, and return that seed."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return seed


@dataclass(frozen=True)
class SeededBatch:
    """Sample indices that seed the generators of whichever process iterates over them."""

    indices: Sequence[Any]
    key: tuple[int, ...]

    def __iter__(self) -> Iterator[Any]:
        seed_generators(*self.key)
        return iter(self.indices)

    def __len__(self) -> int:
        return len(self.indices)


class SeekableBatchSampler:
    """Yields the batches of consecutive epochs, from the position that `seek` sets.

    Args:
        sampler: The sampler of indices.
        batch_size: The number of samples in a batch.
        seed: The run's seed.
        batch_sampler: The config of the batch sampler to wrap. The default is `BatchSampler`.
        drop_last: Passed to the default batch sampler.
    """

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int,
        seed: int,
        batch_sampler: dict[str, Any] | None = None,
        drop_last: bool = False,
    ) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self._config = batch_sampler or dict(type=BatchSampler, drop_last=drop_last)
        self._key = (seed, get_rank(), _DATA_STREAM)
        self._length = len(self._build_batch_sampler())
        # mmengine's iteration-based loop opens its loader before the checkpoint is read.
        self.seek(range(0), 0)

    def seek(self, epochs: range, skip_count: int) -> None:
        """Make the next pass cover `epochs`, without loading its first `skip_count` batches."""
        self._epochs, self._skip_count = epochs, skip_count

    def __len__(self) -> int:
        """Return the number of batches in one epoch."""
        return self._length

    def __iter__(self) -> Iterator[SeededBatch]:
        batches = itertools.chain.from_iterable(map(self._iter_epoch, self._epochs))
        return itertools.islice(batches, self._skip_count, None)

    def _iter_epoch(self, epoch: int) -> Iterator[SeededBatch]:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        # A new one for each pass: an abandoned AspectRatioBatchSampler keeps half-filled buckets.
        for index, indices in enumerate(self._build_batch_sampler()):
            yield SeededBatch(list(indices), (*self._key, epoch, index))

    def _build_batch_sampler(self) -> Any:
        defaults = dict(sampler=self.sampler, batch_size=self.batch_size)
        return DATA_SAMPLERS.build(self._config, default_args=defaults)


def _configure_loader(runner: Runner, loader: dict[str, Any]) -> dict[str, Any]:
    """Make the loader seekable, and let it deliver the padded, pinned batches of CUDA graphs."""
    loader = dict(loader)
    graph_steps = getattr(runner, "graph_steps", None)
    if graph_steps and "collate_fn" not in loader and (packer := graph_steps.get_packer()):
        loader["collate_fn"] = packer
        loader.setdefault("pin_memory", graph_steps.cache.device.type == "cuda")
    loader["batch_sampler"] = dict(
        type=SeekableBatchSampler,
        seed=runner.seed,
        batch_sampler=loader.get("batch_sampler"),
        drop_last=loader.pop("drop_last", False),
    )
    return loader


def _seed_step(loop: BaseLoop) -> None:
    seed = seed_generators(loop.runner.seed, loop.runner.rank, _MODEL_STREAM, loop.iter)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def is_validation_due(loop: BaseLoop, count: int) -> bool:
    """Return whether validation follows `count` epochs, or steps in an iteration-based loop."""
    if loop.runner.val_loop is None or count < loop.val_begin:
        return False
    last = loop.max_iters if isinstance(loop, IterBasedTrainLoop) else loop.max_epochs
    return count % loop.val_interval == 0 or count == last


class ResumableEpochLoop(EpochBasedTrainLoop):
    """`EpochBasedTrainLoop` that starts at any step and prefetches across epoch boundaries."""

    def __init__(self, runner: Runner, dataloader: dict[str, Any], **options: Any) -> None:
        super().__init__(runner, _configure_loader(runner, dataloader), **options)
        self._batches: Iterator[Any] | None = None

    @property
    def batch_index(self) -> int:
        """The index of the next batch within the current epoch."""
        return self.iter - self.epoch * len(self.dataloader)

    def has_pending_validation(self) -> bool:
        """Return whether the run resumes from a checkpoint that a validation should follow."""
        self._decide_current_val_interval()
        return self.iter > 0 and self.batch_index == 0 and is_validation_due(self, self.epoch)

    def run_epoch(self) -> None:
        self.runner.call_hook("before_train_epoch")
        self.runner.model.train()
        indices = range(self.batch_index, len(self.dataloader))
        for index, batch in zip(indices, self._get_batches(), strict=False):
            _seed_step(self)
            self.run_iter(index, batch)
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1

    def _get_batches(self) -> Iterator[Any]:
        """Return an iterator at the current step, which persistent workers keep filled."""
        loader = self.dataloader
        # Hooks that switch the pipeline restart persistent workers by clearing `_iterator`.
        if self._batches is None or self._batches is not loader._iterator:
            end = self.max_epochs if loader.persistent_workers else self.epoch + 1
            loader.batch_sampler.seek(range(self.epoch, end), self.batch_index)
            self._batches = iter(loader)
        return self._batches


class ResumableIterLoop(IterBasedTrainLoop):
    """`IterBasedTrainLoop` that starts at any step without loading the earlier batches."""

    def __init__(self, runner: Runner, dataloader: dict[str, Any], **options: Any) -> None:
        super().__init__(runner, _configure_loader(runner, dataloader), **options)

    def has_pending_validation(self) -> bool:
        """Return whether the run resumes from a checkpoint that a validation should follow."""
        self._decide_current_val_interval()
        return self.iter > 0 and is_validation_due(self, self.iter)

    def run(self) -> torch.nn.Module:
        self.runner.call_hook("before_train")
        self.runner.call_hook("before_train_epoch")
        self.dataloader.batch_sampler.seek(range(self.max_iters), self.iter)
        batches, model = iter(self.dataloader), self.runner.model
        model.train()
        while self.iter < self.max_iters and not self.stop_training:
            batch = next(batches)
            _seed_step(self)
            self.run_iter(batch)
            self._decide_current_val_interval()
            if is_validation_due(self, self.iter):
                self.runner.val_loop.run()
                model.train()
        self.runner.call_hook("after_train_epoch")
        self.runner.call_hook("after_train")
        return model


def split_by_padded_shape(batch: Any, model: torch.nn.Module) -> Iterator[Any]:
    """Split `batch` into runs of consecutive images that the model pads to the same shape.

    Padding is not masked, so padding an image to a larger one's size changes its detections.
    """
    images = batch.get("inputs") if isinstance(batch, dict) else None
    if not (isinstance(images, list) and isinstance(images[0], torch.Tensor)):
        yield batch
        return
    divisor = getattr(getattr(model, "data_preprocessor", None), "pad_size_divisor", 1)
    shapes = [[math.ceil(side / divisor) for side in image.shape[-2:]] for image in images]
    for _, group in itertools.groupby(range(len(images)), shapes.__getitem__):
        indices = list(group)
        yield {key: values[indices[0] : indices[-1] + 1] for key, values in batch.items()}


class ShapeGroupedValLoop(ValLoop):
    """`ValLoop` whose detections do not depend on the batch size. It follows `tile_size`."""

    def __init__(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        super().__init__(runner, *args, **kwargs)
        install_tiled_step(runner, "val")

    def run_iter(self, idx: int, data_batch: Any) -> None:
        for batch in split_by_padded_shape(data_batch, self.runner.detector):
            super().run_iter(idx, batch)


class ShapeGroupedTestLoop(TestLoop):
    """`TestLoop` whose detections do not depend on the batch size. It follows `tile_size`."""

    def __init__(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        super().__init__(runner, *args, **kwargs)
        install_tiled_step(runner, "test")

    def run_iter(self, idx: int, data_batch: Any) -> None:
        for batch in split_by_padded_shape(data_batch, self.runner.detector):
            super().run_iter(idx, batch)
