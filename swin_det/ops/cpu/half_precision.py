"""16-bit matrix multiplications on a CPU that has no kernels for them.

There, torch falls back to loops that are many times slower than float32. A product of
two 16-bit values is exact in float32, so rounding the operands and the result gives the values of
a 16-bit kernel that accumulates in float32.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from swin_det.ops.execution import is_eager_cpu
from swin_det.ops.torch_private import onednn_supports_dtype


def should_emulate(x: Tensor, dtype: torch.dtype) -> bool:
    """Return whether a matrix multiplication of `x` in `dtype` is faster through float32."""
    is_half = dtype in (torch.bfloat16, torch.float16)
    return is_half and is_eager_cpu(x) and not onednn_supports_dtype(dtype)


def emulate(
    function: Callable[..., Tensor], dtype: torch.dtype, *operands: Tensor | None
) -> Tensor:
    """Call `function` in float32 on `operands` rounded to `dtype`, and round its result."""
    with torch.autocast("cpu", enabled=False):
        return function(*(x if x is None else x.to(dtype).float() for x in operands)).to(dtype)
