"""Predicted masks as a tensor subclass that stays run-length encoded until it is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swin_det.structures.masks import RLEMasks

_METADATA_OPS = {Tensor.__len__, Tensor.size, Tensor.dim, Tensor.numel}
_METADATA_OPS |= {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")
}


class MaskTensor(Tensor):
    """An `(N, H, W)` boolean tensor backed by `RLEMasks`.

    Selecting instances, moving between devices, copying and pickling keep the encoding. Any other
    operation decodes the pixels once and uses them from then on, so in-place writes work.
    """

    _runs: RLEMasks
    _pixels: Tensor | None

    def __new__(cls, runs: RLEMasks, device: torch.device | str = "cpu") -> MaskTensor:
        shape = (len(runs), runs.height, runs.width)
        masks = Tensor._make_wrapper_subclass(
            cls, shape, dtype=torch.bool, device=torch.device(device)
        )
        masks._runs, masks._pixels = runs, None
        return masks

    def __getitem__(self, index: Any) -> Tensor:
        if self._pixels is None and (
            isinstance(index, slice | list) or getattr(index, "ndim", None) == 1
        ):
            return MaskTensor(
                self._runs[index.cpu() if isinstance(index, Tensor) else index], self.device
            )
        return self._decode()[index]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._decode())

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        probe = torch.empty(0, 0, 0, dtype=torch.bool, device=self.device).to(*args, **kwargs)
        if self._pixels is None and probe.dtype == torch.bool:
            return MaskTensor(self._runs, probe.device)
        return self._decode().to(*args, **kwargs)

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.to("cpu")

    def detach(self) -> Tensor:
        return self

    def to_rles(self) -> list[dict[str, Any]]:
        """Return compressed COCO RLEs with string counts."""
        return to_rle_masks(self).to_rles()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return MaskTensor, (to_rle_masks(self), self.device)

    def __deepcopy__(self, memo: Any) -> MaskTensor:
        return MaskTensor(to_rle_masks(self), self.device)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"MaskTensor(shape={tuple(self.shape)}, device='{self.device}')"

    def _decode(self) -> Tensor:
        if self._pixels is None:
            self._pixels = torch.from_numpy(self._runs.to_dense()).to(self.device)
        return self._pixels

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _METADATA_OPS:
            return super().__torch_function__(func, types, args, kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(
            *_decode_arguments(args),
            **{name: _decode_arguments(value) for name, value in (kwargs or {}).items()},
        )


def to_rle_masks(masks: Any) -> RLEMasks:
    """Convert an `(N, H, W)` tensor, array or MMDetection mask class. Encoded ones are reused."""
    if isinstance(masks, MaskTensor) and masks._pixels is None:
        return masks._runs
    if isinstance(masks, RLEMasks):
        return masks
    if hasattr(masks, "to_runs"):
        return masks.to_runs()
    if isinstance(masks, Tensor):
        masks = masks.cpu().numpy()
    dense = masks if isinstance(masks, np.ndarray) else masks.to_ndarray()
    return RLEMasks.from_dense(dense, *dense.shape[1:])


def _decode_arguments(value: Any) -> Any:
    if isinstance(value, MaskTensor):
        return value._decode()
    return type(value)(map(_decode_arguments, value)) if type(value) in (list, tuple) else value
