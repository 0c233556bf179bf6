"""The host side of the attention kernels: argument checks, buffers, launches and autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from swin_det.ops.attention import get_unsupported_reason
from swin_det.ops.backend import launch_kernel
from swin_det.ops.execution import is_traced
from swin_det.ops.triton import attention_kernels as kernels
from swin_det.ops.triton.runtime import count_multiprocessors, forbid_double_backward, make_aligned

MAX_POSITIONS = 2**31 - 1  # In a padded batch.
_OFFSETS_PER_PROGRAM = 32
# The programs that fit a multiprocessor's registers. More would leave a last wave part empty.
_FORWARD_OCCUPANCY, _BACKWARD_OCCUPANCY = 3, 2


def fused_window_attention(
    qkv: Tensor,
    qkv_bias: Tensor,
    bias_table: Tensor,
    logit_scale: Tensor | None,
    scale: float,
    window: int,
    shift: int,
    full_bias_grad: bool = False,
) -> Tensor:
    """Attend within the shifted windows of an unpadded feature map.

    Args:
        qkv: `(N, H, W, 3C)`, the last axis ordered (3, heads, 32).
        qkv_bias: `(3C,)`, the values of a padded token. V2 has no key bias, so with a
            `logit_scale` the key part gets no gradient.
        bias_table: `((2 * window - 1) ** 2, heads)`, indexed by query minus key position.
        logit_scale: `(heads,)`, the factor of V2's cosine logits. None selects `scale * q @ k`.
        full_bias_grad: whether `qkv` includes a detached `qkv_bias`, whose gradient is then
            summed over all tokens and not only over the padding.

    Returns:
        `(N, H, W, C)`, in the dtype of `qkv`.
    """
    inputs = (qkv, qkv_bias, bias_table, logit_scale, scale, window, shift, full_bias_grad)
    if is_traced(qkv):
        return _forward_op(*inputs)[0]
    return _WindowAttention.apply(*inputs) if torch.is_grad_enabled() else _forward(*inputs)[0]


class Tiling(NamedTuple):
    """How a window is split into tiles. It does not depend on the image size."""

    tile_size: int
    tile_count: int


def get_tiling(dtype: torch.dtype, window: int) -> Tiling:
    """Return the tiling with which the compiled kernels keep windows of 7 and 8 in registers."""
    tile_size = 32 if dtype == torch.float32 else 64
    return Tiling(tile_size, -(-window * window // tile_size))


class Launcher:
    """The inputs of one call, laid out as the kernels read them.

    Gradients that sum over windows are written as partial sums, one per program, and reduced
    afterwards.
    """

    def __init__(
        self,
        qkv: Tensor,
        qkv_bias: Tensor,
        bias_table: Tensor,
        logit_scale: Tensor | None,
        scale: float,
        window: int,
        shift: int,
    ) -> None:
        batch, height, width, _ = qkv.shape
        self.qkv, self.heads, self.window = make_aligned(qkv), bias_table.shape[1], window
        self.window_count = batch * -(-height // window) * -(-width // window)
        self.tiling = get_tiling(qkv.dtype, window)
        is_tiled = self.tiling.tile_count > 1
        self.inputs = (
            self.qkv,
            make_aligned(qkv_bias.to(qkv.dtype)),
            # The tiled kernels gather from the table in their inner loop, so it is transposed.
            make_aligned((bias_table.t() if is_tiled else bias_table).float()),
            None if logit_scale is None else make_aligned(logit_scale.float()),
            *(float(scale), batch, height, width, self.heads, window, shift),
        )
        is_float32 = qkv.dtype == torch.float32
        uses_tf32 = is_float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.constants = dict(
            TILE=self.tiling.tile_size,
            COSINE=logit_scale is not None,
            DOT="tf32" if uses_tf32 else "ieee",
            # Without tensor cores, each thread holds far more operands in registers.
            num_warps=8 if is_float32 and not uses_tf32 else 4,
            # A loop over tiles is short, and its pipeline also holds the position bias.
            num_stages=2 if is_tiled else 3,
        )

    def run_forward(self) -> tuple[Tensor, Tensor]:
        """Return the output, and the softmax statistics that backward needs."""
        output, log_sums = _allocate_outputs(self.qkv, self.heads, self.window)
        if self.tiling.tile_count == 1:
            groups = self._count_groups(_FORWARD_OCCUPANCY)
            self._launch(kernels.single_tile_forward, (self.heads, groups), output)
        else:
            grid = (self.window_count * self.tiling.tile_count * self.heads,)
            self._launch(kernels.tiled_forward, grid, output, log_sums)
        return output, log_sums

    def run_backward(
        self, grad_output: Tensor, output: Tensor | None, log_sums: Tensor, full_bias_grad: bool
    ) -> list[Tensor]:
        """Return the gradients of `qkv`, `qkv_bias`, `bias_table` and `logit_scale`."""
        (tile_size, tile_count), heads = self.tiling, self.heads
        groups = self._count_groups(_BACKWARD_OCCUPANCY)
        side, channels = tile_count * tile_size, self.qkv.shape[-1]
        grad_output, grad_qkv = make_aligned(grad_output), torch.empty_like(self.qkv)
        row_count = groups if tile_count == 1 else self.window_count * tile_count
        channel_sums = log_sums.new_empty(row_count, channels + heads)
        logit_sums = log_sums.new_empty(groups, heads, side, side)
        results, flag = (grad_qkv, channel_sums), int(full_bias_grad)
        if tile_count == 1:
            kernel, grid = kernels.single_tile_backward, (heads, groups)
            self._launch(kernel, grid, grad_output, *results, logit_sums, flag)
        else:
            softmax, flat_grid = (log_sums, torch.empty_like(log_sums)), (row_count * heads,)
            kernel = kernels.tiled_backward_queries
            self._launch(kernel, flat_grid, grad_output, output, *softmax, *results, flag)
            kernel = kernels.tiled_backward_keys
            self._launch(kernel, flat_grid, grad_output, *softmax, *results, flag)
            kernel = kernels.tiled_backward_bias
            self._launch(kernel, (heads, tile_count**2, groups), grad_output, *softmax, logit_sums)
        grad_qkv_bias, grad_scale = channel_sums.sum(0).split([channels, heads])
        return [grad_qkv, grad_qkv_bias, self._sum_by_offset(logit_sums.sum(0)), grad_scale]

    def _sum_by_offset(self, grad_logits: Tensor) -> Tensor:
        grad_table = grad_logits.new_empty((2 * self.window - 1) ** 2, self.heads)
        grid = (self.heads, -(-len(grad_table) // _OFFSETS_PER_PROGRAM))
        sizes = (self.heads, self.window, grad_logits.shape[-1], _OFFSETS_PER_PROGRAM)
        launch_kernel(kernels.bias_table_backward, grid, grad_table, grad_logits, *sizes)
        return grad_table

    def _count_groups(self, occupancy: int) -> int:
        """Return how many programs share the windows of one head and one pair of tiles."""
        program_count = occupancy * count_multiprocessors(self.qkv.device)
        groups = program_count // (self.heads * self.tiling.tile_count**2)
        return min(self.window_count, max(1, groups))

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
        launch_kernel(kernel, grid, *arguments, *self.inputs, **self.constants)


def check_arguments(
    qkv: Tensor,
    qkv_bias: Tensor,
    bias_table: Tensor,
    logit_scale: Tensor | None,
    window: int,
    shift: int,
) -> None:
    """Raise `ValueError` for arguments that would make the kernels read out of bounds."""
    if qkv.ndim != 4 or bias_table.ndim != 2:
        raise ValueError(
            "qkv must be (N, H, W, 3C) and bias_table (offsets, heads), "
            f"but their shapes are {tuple(qkv.shape)} and {tuple(bias_table.shape)}."
        )
    batch, height, width, channels = qkv.shape
    offsets, heads = bias_table.shape
    if channels % (3 * heads) or qkv_bias.shape != (channels,):
        raise ValueError(
            f"qkv and qkv_bias must both end in 3 × {heads} heads × head_dim channels, "
            f"but their shapes are {tuple(qkv.shape)} and {tuple(qkv_bias.shape)}."
        )
    if offsets != (2 * window - 1) ** 2:
        raise ValueError(f"Window {window} needs {(2 * window - 1) ** 2} bias rows, not {offsets}.")
    if logit_scale is not None and logit_scale.shape != (heads,):
        raise ValueError(f"logit_scale must have shape ({heads},), not {tuple(logit_scale.shape)}.")
    devices = {x.device for x in (qkv, qkv_bias, bias_table, logit_scale) if x is not None}
    if len(devices) > 1:
        raise ValueError(f"Put all tensors on one device, not on {sorted(map(str, devices))}.")
    if not 0 <= shift < window:
        raise ValueError(f"The shift must be from 0 to {window - 1}, not {shift}.")
    if batch * (height + window) * (width + window) > MAX_POSITIONS:
        raise ValueError(f"{batch} maps of {height}×{width} are too many tokens: split the batch.")
    if reason := get_unsupported_reason(qkv.device, qkv.dtype, channels // (3 * heads), window):
        raise ValueError(f'Use attention="portable": {reason}.')


def _allocate_outputs(qkv: Tensor, heads: int, window: int) -> tuple[Tensor, Tensor]:
    """Allocate the output and, if a window has several tiles, log2 of each softmax's sum."""
    *positions, channels = qkv.shape
    is_tiled = get_tiling(qkv.dtype, window).tile_count > 1
    log_sums = qkv.new_empty(*positions, heads if is_tiled else 0, dtype=torch.float32)
    return qkv.new_empty(*positions, channels // 3), log_sums


def _forward(
    qkv: Tensor,
    qkv_bias: Tensor,
    bias_table: Tensor,
    logit_scale: Tensor | None,
    scale: float,
    window: int,
    shift: int,
    full_bias_grad: bool,
) -> tuple[Tensor, Tensor]:
    check_arguments(qkv, qkv_bias, bias_table, logit_scale, window, shift)
    return Launcher(qkv, qkv_bias, bias_table, logit_scale, scale, window, shift).run_forward()


def _backward(
    grad_output: Tensor,
    output: Tensor | None,
    log_sums: Tensor,
    qkv: Tensor,
    qkv_bias: Tensor,
    bias_table: Tensor,
    logit_scale: Tensor | None,
    scale: float,
    window: int,
    shift: int,
    full_bias_grad: bool,
) -> list[Tensor]:
    launcher = Launcher(qkv, qkv_bias, bias_table, logit_scale, scale, window, shift)
    grads = launcher.run_backward(grad_output, output, log_sums, full_bias_grad)
    inputs = zip(grads, (qkv, qkv_bias, bias_table, logit_scale), strict=True)
    return [grad.to(x.dtype) for grad, x in inputs if x is not None]


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    attended, log_sums = output
    # A single tile has no statistics: backward recomputes its softmax from the inputs.
    ctx.save_for_backward(attended if log_sums.shape[-1] else None, log_sums, *inputs[:4])
    ctx.settings = inputs[4:]


@forbid_double_backward
def _differentiate(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    function = _backward_op if is_traced(grad_output) else _backward
    grads = function(grad_output, *ctx.saved_tensors, *ctx.settings)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


class _WindowAttention(torch.autograd.Function):
    """The eager entry. A custom op's dispatch takes longer than a small map takes a GPU."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        outputs = _forward(*inputs)
        _save_context(ctx, inputs, outputs)
        return outputs[0]

    backward = staticmethod(_differentiate)


# The same functions as `torch.library` ops, for `torch.compile`.
_forward_op = torch.library.custom_op("swin_det::window_attention", _forward, mutates_args=())
_backward_op = torch.library.custom_op(
    "swin_det::window_attention_backward",
    # An op's outputs may not share storage, as the sums of channels do.
    lambda *arguments: [grad.clone() if grad.ndim == 1 else grad for grad in _backward(*arguments)],
    mutates_args=(),
    schema=torch.library.infer_schema(_backward, mutates_args=()),
)
_forward_op.register_autograd(_differentiate, setup_context=_save_context)


@_forward_op.register_fake
def _get_fake_outputs(
    qkv: Tensor,
    qkv_bias: Tensor,
    table: Tensor,
    logit_scale: Any,
    scale: float,
    window: int,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    return _allocate_outputs(qkv, table.shape[1], window)


@_backward_op.register_fake
def _get_fake_gradients(grad_output: Tensor, output: Any, log_sums: Tensor, *inputs: Any) -> Any:
    return [x.new_empty(x.shape) for x in inputs if isinstance(x, Tensor)]
