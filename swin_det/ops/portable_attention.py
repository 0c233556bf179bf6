"""Window attention in torch ops: the reference, the fallback of the kernels and the export path."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.cpu.half_precision import emulate, should_emulate
from swin_det.ops.execution import is_traced, promote_to_float32
from swin_det.ops.torch_private import is_exporting, is_func_transform_active, softmax_backward
from swin_det.ops.windows import (
    MaskGroup,
    WindowChunk,
    WindowGrid,
    WindowPartition,
    get_partition,
    get_relative_position_index,
    window_partition,
    window_reverse,
)

_MIN_LOGIT = -50.0  # Relative to the row's maximum: a weight of 2e-22, below float64's rounding.
MIN_NORM = 1e-12
KERNEL_HEAD_DIM = 32  # As in every published Swin. The GPU and CPU kernels take no other.

MaskGroups = tuple[MaskGroup, ...]
ChunkAttention = Callable[[Tensor, WindowChunk], Tensor]


class AttentionParams(NamedTuple):
    """The inputs of window attention other than the tokens. V1 and V2 differ only in these.

    Attributes:
        qkv_bias: `(3C,)`, the projection's bias, and so the query, key and value of padding.
        bias_table: `((2 * table_window - 1) ** 2, heads)`, indexed by query minus key position.
        logit_scale: `(heads,)`, the factor of V2's cosine logits, or None for dot products.
        scale: the factor of V1's dot products.
    """

    qkv_bias: Tensor
    bias_table: Tensor
    logit_scale: Tensor | None
    scale: float
    table_window: int
    dropout_p: float = 0.0


def portable_window_attention(qkv: Tensor, params: AttentionParams, grid: WindowGrid) -> Tensor:
    """Attend within the windows of `(N, H, W, 3C)` projected tokens. Return `(N, H, W, C)`."""
    position_bias = gather_position_bias(params, grid.window)
    output = attend_windows(qkv.flatten(0, 2), params, position_bias, get_partition(grid, qkv))
    return output.view(*qkv.shape[:3], qkv.shape[3] // 3)


def gather_position_bias(params: AttentionParams, window: tuple[int, int]) -> Tensor:
    """Return the `(1, heads, L, L)` position bias of a window of L tokens."""
    table = params.bias_table.t().contiguous()
    index, heads = get_relative_position_index(window, params.table_window, table), len(table)
    return table.gather(1, index.view(1, -1).expand(heads, -1)).view(1, heads, *index.shape)


def bind_attention(params: AttentionParams, window: tuple[int, int]) -> ChunkAttention:
    """Return `attend_windows` as a function of a chunk's `(T, 3C)` tokens without their bias."""
    position_bias = gather_position_bias(params, window)
    return lambda qkv, chunk: attend_windows(
        qkv + params.qkv_bias.to(qkv.dtype), params, position_bias, chunk.partition
    )


def attend_windows(
    qkv: Tensor, params: AttentionParams, position_bias: Tensor, partition: WindowPartition
) -> Tensor:
    """Attend within the windows of `(T, 3C)` projected tokens. Return `(T, C)`."""
    attend = partial(_attend_windows, params, partition)
    if should_emulate(qkv, qkv.dtype):
        return emulate(attend, qkv.dtype, qkv, params.qkv_bias, position_bias)
    return attend(qkv, params.qkv_bias, position_bias)


def _attend_windows(
    params: AttentionParams,
    partition: WindowPartition,
    qkv: Tensor,
    padding_qkv: Tensor,
    position_bias: Tensor,
) -> Tensor:
    _, heads, area, _ = position_bias.shape
    row_count, head_dim = qkv.shape[0], qkv.shape[1] // (3 * heads)
    qkv = window_partition(qkv, padding_qkv.to(qkv.dtype), partition, area)
    q, k, v = qkv.view(-1, area, 3, heads, head_dim).unbind(2)
    if params.logit_scale is not None:
        q = l2_normalize_and_scale(q, params.logit_scale)
        k = l2_normalize_and_scale(k, torch.ones_like(params.logit_scale))
    # The CPU's SDPA kernel has no gradient for a bias, and in bfloat16 it takes twice as long.
    needs_grad = position_bias.requires_grad or is_func_transform_active()
    avoid_sdpa = qkv.is_cpu and (needs_grad or qkv.dtype == torch.bfloat16)
    attend = _attend_with_matmul if avoid_sdpa or is_exporting() else _attend_with_sdpa
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    output = attend(q, k, v, position_bias.to(qkv.dtype), partition.groups, params)
    return window_reverse(output.reshape(-1, heads * head_dim), partition, row_count)


def _attend_with_sdpa(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, groups: MaskGroups, params: AttentionParams
) -> Tensor:
    """Map `(windows, heads, L, D)` inputs to `(windows, L, heads, D)`."""
    counts = [group.window_count for group in groups]
    inputs = zip(*(x.split(counts) if len(groups) > 1 else (x,) for x in (q, k, v)), strict=True)
    outputs = []
    for (query, key, value), (_, mask) in zip(inputs, groups, strict=True):
        attn_mask = bias if mask is None else bias + mask.to(bias.dtype)
        output = F.scaled_dot_product_attention(
            query, key, value, attn_mask, params.dropout_p, scale=params.scale
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _attend_with_matmul(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, groups: MaskGroups, params: AttentionParams
) -> Tensor:
    """Compute the same as `_attend_with_sdpa`."""
    q, k = q.contiguous(), k.contiguous()
    if is_traced(q):
        ((_, mask),) = groups
        logits = bias.add(q @ k.mT, alpha=params.scale)
        weights = (logits if mask is None else logits + mask.to(logits.dtype)).softmax(-1)
    else:
        weights = _AttentionWeights.apply(q, k, bias, groups, params.scale)
    return (F.dropout(weights, params.dropout_p) @ v).transpose(1, 2)


class _AttentionWeights(torch.autograd.Function):
    """Computes the softmax in place. Autograd's gradient for `k` would be transposed."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, bias: Tensor, groups: MaskGroups, scale: float
    ) -> Tensor:
        logits = q @ k.mT
        _add_masks_in_place(torch.add(bias, logits, alpha=scale, out=logits), groups)
        weights, ctx.scale = torch.softmax(logits, -1, out=logits), scale
        ctx.save_for_backward(q, k, weights)
        return weights

    @staticmethod
    def backward(ctx: Any, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
        q, k, weights = ctx.saved_tensors
        grad_logits = softmax_backward(grad_weights, weights)
        matrices, ignored = grad_logits.flatten(0, 1), q.new_empty(())
        grad_q, grad_k = (
            torch.baddbmm(ignored, left, x.flatten(0, 1), beta=0, alpha=ctx.scale).view(x.shape)
            for left, x in ((matrices, k), (matrices.mT, q))
        )
        grad_bias = grad_logits.sum(0, keepdim=True) if ctx.needs_input_grad[2] else None
        return grad_q, grad_k, grad_bias, None, None


def _add_masks_in_place(logits: Tensor, groups: MaskGroups) -> None:
    parts = logits.split([group.window_count for group in groups])
    for part, (_, mask) in zip(parts, groups, strict=True):
        if mask is None:
            continue
        part.add_(mask.to(part.dtype))
        if part.dtype != torch.bfloat16:
            # exp(-100) is a subnormal number, on which CPUs are many times slower than on zero.
            torch.threshold_(part.sub_(part.amax(-1, keepdim=True)), _MIN_LOGIT, -torch.inf)


def l2_normalize_and_scale(x: Tensor, scales: Tensor) -> Tensor:
    """Rescale `(windows, L, heads, D)` vectors to the norms in `scales`, `(heads,)`.

    Norms are computed in at least float32. A zero vector stays zero and gets no gradient.
    """
    scales = scales[:, None]
    if is_traced(x):
        return (x * (scales * _get_inverse_norms(x))).to(x.dtype)
    return _NormalizeAndScale.apply(x, scales)[0]


def _get_inverse_norms(x: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(promote_to_float32(x), dim=-1, keepdim=True)
    # Every padded key is zero. `F.normalize` would give it a gradient of 1e12.
    return norms.detach().sign() / norms.clamp_min(MIN_NORM)


class _NormalizeAndScale(torch.autograd.Function):
    """Saves its output, which attention saves anyway, where autograd would save all of `qkv`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        # Head-major memory, as the following matrix multiplications need.
        dtype = torch.promote_types(x.dtype, torch.float32)
        output = torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=dtype, device=x.device)
        inverse = _get_inverse_norms(output.copy_(x).transpose(1, 2)).transpose(1, 2)
        output = output.mul_(inverse * scales).to(x.dtype)
        ctx.save_for_backward(output, inverse, scales)
        return output, inverse  # `inverse` must be an output to take part in second derivatives.

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_inverse: Tensor) -> tuple[Tensor, Tensor]:
        output, inverse, scales = ctx.saved_tensors
        # The factors below can exceed the range of float16, but not that of bfloat16.
        dtype = inverse.dtype if output.dtype == torch.float16 else output.dtype
        output, grad_output = output.to(dtype), grad_output.to(dtype)
        dot = (grad_output * output).sum(-1, keepdim=True).to(inverse.dtype)
        radial = ((dot + grad_inverse * inverse) * (inverse / scales)).to(dtype)
        grad_input = (grad_output * (inverse * scales).to(dtype)).addcmul_(output, radial, value=-1)
        return grad_input, dot.sum((0, 1)) / scales
