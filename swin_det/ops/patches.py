"""Splitting feature maps into non-overlapping patches."""

import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.execution import is_traced


def pad_to_patches(x: Tensor, size: int) -> Tensor:
    """Zero-pad `(N, H, W, C)` at the bottom and right to multiples of `size`."""
    _, height, width, _ = x.shape
    if not (is_traced(x) or height % size or width % size):
        return x
    rows, columns = (height + size - 1) // size, (width + size - 1) // size
    return F.pad(x, (0, 0, 0, columns * size - width, 0, rows * size - height))


def view_patches(x: Tensor, size: int) -> Tensor:
    """View `(N, H, W, C)`, padded if necessary, as `(N, h, w, size, size, C)` patches."""
    batch, height, width, channels = x.shape
    rows, columns = (height + size - 1) // size, (width + size - 1) // size
    return pad_to_patches(x, size).view(batch, rows, size, columns, size, channels).transpose(2, 3)


def flatten_patches(x: Tensor, size: int) -> Tensor:
    """Return the patches of `(N, H, W, C)` as `(N, h, w, C * size**2)`, in `nn.Unfold`'s order."""
    return view_patches(x, size).movedim(-1, -3).flatten(-3)
