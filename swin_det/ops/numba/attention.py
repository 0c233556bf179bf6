"""Window attention on a chunk of tokens, through the kernels of `attention_kernels.py`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swin_det.ops import portable_attention
from swin_det.ops.cpu.autograd import Gradients, apply_with_backward, differentiate_reference
from swin_det.ops.cpu.memory import empty_rows
from swin_det.ops.numba import attention_kernels as kernels
from swin_det.ops.numba.runtime import TASKS_PER_THREAD, check_shapes, launch_kernel
from swin_det.ops.portable_attention import KERNEL_HEAD_DIM, AttentionParams
from swin_det.ops.windows import WindowChunk


def attend_chunk(
    params: AttentionParams, window: tuple[int, int], qkv: Tensor, chunk: WindowChunk
) -> Tensor:
    """Attend within the windows of `(T, 3C)` tokens, after adding their bias. Return `(T, C)`."""
    shared = params.qkv_bias, params.bias_table, params.logit_scale
    inputs = [qkv, *(x.float() for x in shared if x is not None)]
    side, heads = 2 * params.table_window - 1, params.bias_table.shape[1]
    shapes = [
        (chunk.padded_row_count, 3 * heads * KERNEL_HEAD_DIM),
        qkv.shape[1:],
        (side**2, heads),
        (heads,),
    ]
    check_shapes("attention", inputs, shapes)
    call = _Call(params, window, chunk)
    return apply_with_backward(
        call.run_forward, call.run_backward, qkv.shape[1] // 3, qkv.dtype, *inputs
    )


class _Call:
    """The functions of `(qkv, qkv_bias, bias_table)`, followed in V2 by `logit_scale`."""

    def __init__(
        self, params: AttentionParams, window: tuple[int, int], chunk: WindowChunk
    ) -> None:
        self.params, self.window, self.chunk = params, window, chunk
        window_count, heads = chunk.slot_rows.shape[0], params.bias_table.shape[1]
        group_count = math.ceil(TASKS_PER_THREAD * torch.get_num_threads() / heads)
        is_cosine = params.logit_scale is not None
        self.sizes = kernels.Sizes(
            window_count,
            min(window_count, group_count),
            *window,
            params.table_window,
            heads,
            is_cosine,
        )

    def run_forward(self, *inputs: Tensor) -> Tensor:
        output = self._allocate_rows(inputs[0], inputs[0].shape[1] // 3)
        self._launch(kernels.attention_forward, inputs, output)
        return output

    def run_backward(self, grad_output: Tensor, _: Sequence[bool], *inputs: Tensor) -> Gradients:
        if torch.is_grad_enabled():
            return differentiate_reference(self._run_reference, inputs, grad_output)
        qkv, *shared = inputs
        grad_qkv, group_count = self._allocate_rows(qkv, qkv.shape[1]), self.sizes.group_count
        # Each group of windows has its own sums, so that the order of the tasks changes no result.
        sums = [
            x.new_zeros(x.shape if group_count == 1 else (group_count, *x.shape)) for x in shared
        ]
        self._launch(kernels.attention_backward, inputs, grad_output, grad_qkv, *sums[:2], sums[-1])
        return grad_qkv, *(sums if group_count == 1 else (x.sum(0) for x in sums))

    def _run_reference(
        self, qkv: Tensor, qkv_bias: Tensor, table: Tensor, logit_scale: Any = None
    ) -> Tensor:
        params = self.params._replace(qkv_bias=qkv_bias, bias_table=table, logit_scale=logit_scale)
        return portable_attention.bind_attention(params, self.window)(qkv, self.chunk)

    def _launch(self, kernel: Any, inputs: Sequence[Tensor], *others: Tensor) -> None:
        sizes, inputs = self.sizes, [x.contiguous() for x in inputs]
        # V1 passes the table again in place of `logit_scale`, which it does not read.
        tensors = *inputs[:3], inputs[-1], self.chunk.slot_rows, self.chunk.slot_regions, *others
        scalars, scratch_numel = (float(self.params.scale), sizes), kernels.get_scratch_numel(sizes)
        launch_kernel(
            kernel, sizes.group_count * sizes.heads, *tensors, *scalars, scratch_numel=scratch_numel
        )

    def _allocate_rows(self, like: Tensor, columns: int) -> Tensor:
        """Return a matrix with a row for each of `like`. Those in no window are zeros."""
        output, token_count = empty_rows(like.shape[0], columns, like), self.chunk.rows.shape[0]
        if token_count < like.shape[0]:
            output[token_count:] = 0
        return output
