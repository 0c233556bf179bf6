"""The autograd functions behind `ops.fused`, which documents them and holds their references."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swin_det.ops.backend import launch_kernel
from swin_det.ops.fused import Branch, Norm
from swin_det.ops.triton import fused_kernels as kernels
from swin_det.ops.triton.runtime import count_multiprocessors, forbid_double_backward

TILE_NUMEL = 2048
NUMEL_PER_WARP = 512
GELU_TILE = (16, 128)
# Programs per multiprocessor in backward. A norm's partial sums are wide, so it runs one wave.
NORM_OCCUPANCY, GELU_OCCUPANCY = 3, 15

_NO_BRANCH = (None, None, None, 1.0)
_NO_NORM = (None, None, 0.0)

Gradients = tuple[Tensor | None, ...]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Linear.apply(x, weight, bias)


def layer_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    return _LayerNorm.apply(x.contiguous(), *_unpack_norm(norm), dtype)


def add_branch(x: Tensor, branch: Branch) -> Tensor:
    return _AddBranch.apply(x.contiguous(), *_unpack_branch(branch))


def add_norm_linear(
    x: Tensor,
    branch: Branch | None,
    norm: Norm,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    inputs = (*_unpack_branch(branch), *_unpack_norm(norm), weight, bias, dtype)
    return _AddNormLinear.apply(x.contiguous(), *inputs)


def merge_norm_linear(x: Tensor, norm: Norm | None, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return _MergeNormLinear.apply(x.contiguous(), *_unpack_norm(norm), weight, dtype)


def norm_add(x: Tensor, branch: Branch, norm: Norm, writes_copy: bool) -> tuple[Tensor, ...]:
    return _NormAdd.apply(x.contiguous(), *_unpack_branch(branch), *_unpack_norm(norm), writes_copy)


def bias_gelu_linear(x: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
    return _BiasGeluLinear.apply(x.contiguous(), bias.contiguous(), weight)


def _unpack_branch(branch: Branch | None) -> tuple[Any, ...]:
    if branch is None:
        return _NO_BRANCH
    output, bias, noise, keep_prob = branch
    if noise is None:
        # A pointer that is never read avoids a second binary.
        noise, keep_prob = output.new_empty(1, dtype=torch.float32), 1.0
    return output.contiguous(), bias.contiguous(), noise, float(keep_prob)


def _unpack_norm(norm: Norm | None) -> tuple[Any, ...]:
    if norm is None:
        return _NO_NORM
    return norm.weight.contiguous(), norm.bias.contiguous(), float(norm.eps)


class _RowLauncher:
    """Launches the norm kernels over the rows of `x` or, with `merge`, over its 2×2 patches."""

    def __init__(self, x: Tensor, keep_prob: float, eps: float, merge: bool = False) -> None:
        self.device = x.device
        height, width = x.shape[1:3] if x.ndim == 4 else (1, 1)
        self.shape = x.shape
        if merge:
            self.shape = torch.Size((len(x), (height + 1) // 2, (width + 1) // 2, 4 * x.shape[3]))
        self.channels, row_count = self.shape[-1], self.shape[:-1].numel()
        columns = 1 << (self.channels - 1).bit_length()
        rows = max(1, TILE_NUMEL // columns)
        self.tile_count = -(-row_count // rows)
        self.warp_count = rows * columns // NUMEL_PER_WARP
        self.scalars = (keep_prob, eps, row_count, height, width, self.channels, rows, columns)

    def allocate(self, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.shape, dtype=dtype, device=self.device)

    def run_forward(self, kernel: Any, *tensors: Tensor | None, **constants: Any) -> None:
        self._launch(kernel, self.tile_count, *tensors, **constants)

    def run_backward(self, kernel: Any, *tensors: Tensor | None, **constants: Any) -> Gradients:
        """Return the gradients of the norm's weight and bias, and of the branch's bias."""
        program_count = min(self.tile_count, NORM_OCCUPANCY * count_multiprocessors(self.device))
        shape = (program_count, 3, self.channels)
        partial_sums = torch.empty(shape, dtype=torch.float32, device=self.device)
        self._launch(kernel, program_count, partial_sums, *tensors, **constants)
        return partial_sums.sum(0).unbind()

    def _launch(self, kernel: Any, program_count: int, *tensors: Any, **constants: Any) -> None:
        constants["num_warps"] = self.warp_count
        launch_kernel(kernel, (program_count,), *tensors, *self.scalars, **constants)


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    return None if tensor is None else tensor.to(dtype)


def _compute_grad_weight(grad_output: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a linear layer's weight gradient in `dtype`, with no rounding to half precision."""
    left, right = grad_output.flatten(0, -2).T, x.flatten(0, -2)
    if dtype != torch.float32 or x.dtype == dtype:
        return torch.mm(left, right)
    if x.is_cpu:  # Triton's interpreter. `out_dtype` has no CPU kernel.
        return torch.mm(left.float(), right.float())
    return torch.mm(left, right, out_dtype=dtype)


def _select_gradients(ctx: Any, *grads: Tensor | None) -> Gradients:
    """Return one value per input: None for those after `grads` and those that need no gradient."""
    needed = ctx.needs_input_grad
    return tuple(grads[i] if i < len(grads) and needed[i] else None for i in range(len(needed)))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight_dtype, weight = weight.dtype, weight.to(x.dtype)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return F.linear(x, weight, _cast(bias, x.dtype))

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        return (
            grad_output @ weight if ctx.needs_input_grad[0] else None,
            None if x is None else _compute_grad_weight(grad_output, x, ctx.weight_dtype),
            grad_output.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None,
        )


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, dtype: torch.dtype
    ) -> Tensor:
        ctx.launcher = _RowLauncher(x, 1.0, eps)
        ctx.save_for_backward(x, weight, bias)
        output = ctx.launcher.allocate(dtype)
        tensors = (x, None, None, None, weight, bias, None, output)
        ctx.launcher.run_forward(kernels.add_norm_forward, *tensors, MERGE=False)
        return output

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        x, weight, bias = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        tensors = (x, None, weight, bias, None, grad_output.contiguous(), grad_x, None, None)
        sums = ctx.launcher.run_backward(kernels.add_norm_backward, *tensors, MERGE=False)
        return _select_gradients(ctx, grad_x, *sums[:2])


class _AddBranch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor, branch_bias: Tensor, noise: Tensor, keep_prob: float
    ) -> Tensor:
        ctx.launcher, ctx.dtype = _RowLauncher(x, keep_prob, 0.0), branch.dtype
        ctx.save_for_backward(noise)
        total = torch.empty_like(x)
        tensors = (x, branch, branch_bias, noise, None, None, total, None)
        ctx.launcher.run_forward(kernels.add_norm_forward, *tensors, MERGE=False)
        return total

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad_total: Tensor) -> Gradients:
        (noise,), grad_total = ctx.saved_tensors, grad_total.contiguous()
        grad_branch = ctx.launcher.allocate(ctx.dtype)
        tensors = (None, noise, None, None, grad_total, None, None, grad_branch, None)
        sums = ctx.launcher.run_backward(kernels.add_norm_backward, *tensors, MERGE=False)
        return _select_gradients(ctx, grad_total, grad_branch, sums[2])


class _AddNormLinear(torch.autograd.Function):
    """Returns `x` even without a branch, so that its kernel adds the residual's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
        branch, branch_bias, noise, keep_prob, gamma, beta, eps, weight, bias, dtype = inputs
        ctx.launcher = _RowLauncher(x, keep_prob, eps)
        ctx.weight_dtype, weight = weight.dtype, weight.to(dtype)
        total = None if branch is None else torch.empty_like(x)
        normalized = ctx.launcher.allocate(dtype)
        tensors = (x, branch, branch_bias, noise, gamma, beta, total, normalized)
        ctx.launcher.run_forward(kernels.add_norm_forward, *tensors, MERGE=False)
        total = x if total is None else total
        ctx.save_for_backward(total, noise, gamma, beta, weight)
        return total, F.linear(normalized, weight, _cast(bias, dtype))

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad_total: Tensor, grad_output: Tensor) -> Gradients:
        total, noise, gamma, beta, weight = ctx.saved_tensors
        needs_grad_weight, needs_grad_bias = ctx.needs_input_grad[8:10]
        grad_x, normalized = torch.empty_like(total), ctx.launcher.allocate(weight.dtype)
        grad_branch = None if noise is None else torch.empty_like(normalized)
        grads = (grad_total.contiguous(), (grad_output @ weight).contiguous(), grad_x, grad_branch)
        grad_gamma, grad_beta, grad_branch_bias = ctx.launcher.run_backward(
            kernels.add_norm_backward, total, noise, gamma, beta, *grads, normalized, MERGE=False
        )
        dtype = ctx.weight_dtype
        return _select_gradients(
            ctx,
            *(grad_x, grad_branch, grad_branch_bias, None, None, grad_gamma, grad_beta, None),
            _compute_grad_weight(grad_output, normalized, dtype) if needs_grad_weight else None,
            grad_output.flatten(0, -2).sum(0) if needs_grad_bias else None,
        )


class _MergeNormLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *inputs: Any) -> Tensor:
        gamma, beta, eps, weight, dtype = inputs
        ctx.launcher = _RowLauncher(x, 1.0, eps, merge=True)
        ctx.weight_dtype, weight = weight.dtype, weight.to(dtype)
        ctx.save_for_backward(x, gamma, beta, weight)
        patches = ctx.launcher.allocate(dtype)
        tensors = (x, None, None, None, gamma, beta, None, patches)
        ctx.launcher.run_forward(kernels.add_norm_forward, *tensors, MERGE=True)
        return F.linear(patches, weight)

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        x, gamma, beta, weight = ctx.saved_tensors
        grad_x, patches = torch.empty_like(x), ctx.launcher.allocate(weight.dtype)
        grad_patches = (grad_output @ weight).contiguous()
        tensors = (x, None, gamma, beta, None, grad_patches, grad_x, None, patches)
        sums = ctx.launcher.run_backward(kernels.add_norm_backward, *tensors, MERGE=True)
        grad_weight = _compute_grad_weight(grad_output, patches, ctx.weight_dtype)
        return _select_gradients(ctx, grad_x, *sums[:2], None, grad_weight)


class _NormAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
        branch, branch_bias, noise, keep_prob, weight, bias, eps, writes_copy = inputs
        ctx.launcher = _RowLauncher(x, keep_prob, eps)
        ctx.save_for_backward(branch, branch_bias, noise, weight)
        total, total_copy = torch.empty_like(x), torch.empty_like(branch) if writes_copy else None
        tensors = (x, branch, branch_bias, noise, weight, bias, total, total_copy)
        ctx.launcher.run_forward(kernels.norm_add_forward, *tensors)
        return (total,) if total_copy is None else (total, total_copy)

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad_total: Tensor, grad_copy: Tensor | None = None) -> Gradients:
        saved, grad_x = ctx.saved_tensors, None
        grad_total, grad_branch = grad_total.contiguous(), torch.empty_like(saved[0])
        if grad_copy is not None:
            grad_copy, grad_x = grad_copy.contiguous(), torch.empty_like(grad_total)
        grad_weight, grad_bias, grad_branch_bias = ctx.launcher.run_backward(
            kernels.norm_add_backward, *saved, grad_total, grad_copy, grad_x, grad_branch
        )
        grad_x = grad_total if grad_x is None else grad_x
        grads = (grad_x, grad_branch, grad_branch_bias, None, None, grad_weight, grad_bias)
        return _select_gradients(ctx, *grads)


class _BiasGeluLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, weight: Tensor) -> Tensor:
        ctx.weight_dtype, weight = weight.dtype, weight.to(x.dtype)
        ctx.save_for_backward(x, bias, weight)
        activation, sizes = torch.empty_like(x), (x.shape[:-1].numel(), x.shape[-1])
        ctx.tile_counts = [-(-size // tile) for size, tile in zip(sizes, GELU_TILE, strict=True)]
        grid = (ctx.tile_counts[0] * ctx.tile_counts[1],)
        launch_kernel(kernels.bias_gelu_forward, grid, x, bias, activation, *sizes, *GELU_TILE)
        return F.linear(activation, weight)

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        x, bias, weight = ctx.saved_tensors
        (row_tiles, column_tiles), sizes = ctx.tile_counts, (x.shape[:-1].numel(), x.shape[-1])
        program_count = GELU_OCCUPANCY * count_multiprocessors(x.device)
        groups = min(row_tiles, max(1, program_count // column_tiles))
        partial_sums = x.new_empty(groups, x.shape[-1], dtype=torch.float32)
        # The input's gradient overwrites the activation's, which lowers the peak memory.
        grad, activation = (grad_output @ weight).contiguous(), torch.empty_like(x)
        tensors, grid = (x, bias, grad, activation, partial_sums), (column_tiles, groups)
        launch_kernel(kernels.bias_gelu_backward, grid, *tensors, *sizes, *GELU_TILE)
        grad_weight = None
        if ctx.needs_input_grad[2]:
            grad_weight = _compute_grad_weight(grad_output, activation, ctx.weight_dtype)
        return grad, partial_sums.sum(0), grad_weight
