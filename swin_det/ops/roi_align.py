"""RoIAlign over a feature pyramid of channels-last maps."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
import torchvision.ops
from torch import Tensor

from swin_det.ops.backend import should_use_triton
from swin_det.ops.boxes import draw_boxes
from swin_det.ops.cpu.roi_align import align_with_embedding_bag
from swin_det.ops.execution import is_eager_cpu, is_traced


class FeaturePyramid:
    """The (N, C, H, W) `maps` of one forward pass, for any number of `roi_align` calls."""

    def __init__(self, maps: Sequence[Tensor]) -> None:
        self.maps = maps
        self._flat_pyramid = None
        if _fits_kernel(maps) and should_use_triton(check_roi_align, maps[0], maps[0].shape[1]):
            from swin_det.ops.triton.roi_align import FlatPyramid

            self._flat_pyramid = FlatPyramid(maps)

    def roi_align(
        self,
        rois: Tensor,
        levels: Tensor,
        scales: tuple[float, ...],
        size: tuple[int, int],
        sampling_ratio: int,
        margin: float = 1.0,
    ) -> Tensor:
        """Aligned average RoIAlign of each RoI on its level. RoIs are never rounded below float32.

        Every map stays in the autograd graph even if no RoI reads it, as DDP requires.

        Args:
            rois: (K, 5) as image index, x1, y1, x2, y2.
            levels: (K,) indices into `scales`.
            scales: the map pixels per image pixel of the first levels.
            margin: a sample farther than this from the centers of a map's outer pixels is zero.

        Returns:
            (K, C, h, w) in channels-last memory.
        """
        arguments = (rois, levels, scales, size, sampling_ratio, margin)
        if self._flat_pyramid is None:
            return _align_by_level(self.maps, *arguments).permute(0, 3, 1, 2)
        return self._flat_pyramid.roi_align(*arguments).permute(0, 3, 1, 2)


def _fits_kernel(maps: Sequence[Tensor]) -> bool:
    """The kernel derives each level's size from the first one's. Its backward pass uses atomics."""
    if torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled():
        return False
    return not is_traced(maps[0]) and all(
        coarse.shape == (*fine.shape[:2], (fine.shape[2] + 1) // 2, (fine.shape[3] + 1) // 2)
        and coarse.dtype == fine.dtype
        for fine, coarse in pairwise(maps)
    )


def _align_by_level(
    maps: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    scales: tuple[float, ...],
    size: tuple[int, int],
    sampling_ratio: int,
    margin: float,
) -> Tensor:
    dtype = torch.promote_types(maps[0].dtype, torch.float32)
    pooled = rois.new_zeros(rois.shape[0], *size, maps[0].shape[1], dtype=dtype)
    for level, (features, scale) in enumerate(zip(maps, scales, strict=False)):
        rows = (levels == level).nonzero()[:, 0]
        inputs = features.to(dtype), rois[rows].to(dtype)
        if is_eager_cpu(rois) or margin != 1:
            values = align_with_embedding_bag(*inputs, size, scale, sampling_ratio, margin)
        else:
            values = torchvision.ops.roi_align(*inputs, size, scale, sampling_ratio, aligned=True)
            values = values.permute(0, 2, 3, 1)
        pooled.index_add_(0, rows, values)  # Unlike assignment, its backward pass copies nothing.
    return pooled


def check_roi_align(
    device: torch.device, dtype: torch.dtype, channels: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the kernel's result and gradients, each with torchvision's."""
    from swin_det.ops.triton.roi_align import FlatPyramid

    generator = torch.Generator(device).manual_seed(0)
    maps = [
        torch.randn(2, channels, *size, generator=generator, device=device, dtype=dtype)
        for size in ((21, 26), (11, 13))
    ]
    maps = [x.requires_grad_() for x in maps]
    indices = torch.arange(6, device=device)
    rois = torch.cat([indices[:, None] // 3, draw_boxes(generator, 6) * 0.93 - 4], 1)
    arguments = (rois, indices % 2, (0.5, 0.25), (3, 2), 0, 1.0)
    results = [
        (pooled, *torch.autograd.grad(pooled.square().sum(), maps))
        for pooled in (FlatPyramid(maps).roi_align(*arguments), _align_by_level(maps, *arguments))
    ]
    yield from zip(*results, strict=True)
