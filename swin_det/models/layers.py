"""The layers of Swin V1 and V2. Feature maps are `(N, H, W, C)`.

Submodules are named and nested as in mmdet's `SwinTransformer`, whose state dicts load unchanged.

Each `forward` here defines its layer's result. `run_blocks` may compute that same result in CPU
chunks or with fused GPU kernels. It calls `forward` itself when a block is traced, has a hook, or
no longer has the submodules that `record_structure` saw.
"""

import math

import torch
from torch import Tensor, nn

from swin_det.models.config import SwinConfig
from swin_det.ops.attention import window_attention
from swin_det.ops.execution import promote_to_float32
from swin_det.ops.executor import record_structure, run_blocks
from swin_det.ops.fused import LayerNorm
from swin_det.ops.linear import Linear
from swin_det.ops.patches import flatten_patches, pad_to_patches
from swin_det.ops.portable_attention import AttentionParams
from swin_det.ops.windows import WindowGrid, build_relative_position_index


def build_norm(config: SwinConfig, channels: int) -> LayerNorm:
    """Return a layer norm over `channels`, with the configured epsilon and backend."""
    return LayerNorm(channels, config.norm_eps, config.attention)


class PatchEmbed(nn.Module):
    """Embeds `(N, in_channels, H, W)` images as `(N, H / patch_size, W / patch_size, C)` tokens."""

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        channels, size = config.get_channels(0), config.patch_size
        self.patch_size = size
        self.projection = nn.Conv2d(config.in_channels, channels, size, stride=size)
        self.norm = build_norm(config, channels) if config.patch_norm else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        images = pad_to_patches(images.permute(0, 2, 3, 1), self.patch_size).permute(0, 3, 1, 2)
        return self.norm(self.projection(images).permute(0, 2, 3, 1))


class PatchMerging(nn.Module):
    """Merges each 2×2 group of tokens: `(N, H, W, C)` to `(N, H / 2, W / 2, 2C)`, rounding up."""

    def __init__(self, config: SwinConfig, stage: int) -> None:
        super().__init__()
        channels = config.get_channels(stage)
        self.post_norm = config.architecture.version == 2
        norm_channels = 2 * channels if self.post_norm else 4 * channels
        self.norm = build_norm(config, norm_channels) if config.patch_norm else nn.Identity()
        self.reduction = Linear(4 * channels, 2 * channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.reduce_channels(flatten_patches(x, 2))

    def reduce_channels(self, x: Tensor) -> Tensor:
        """Map `(..., 4C)` concatenated tokens to `(..., 2C)`."""
        return self.norm(self.reduction(x)) if self.post_norm else self.reduction(self.norm(x))


class WindowAttention(nn.Module):
    """Multi-head self-attention within windows. Subclasses define the logits and position bias."""

    def __init__(self, config: SwinConfig, stage: int, qkv_bias: bool) -> None:
        super().__init__()
        channels = config.get_channels(stage)
        self.num_heads = config.architecture.num_heads[stage]
        self.head_dim = channels // self.num_heads
        self.window_size = config.architecture.window_size
        self.backend = config.attention
        self.qkv = Linear(channels, 3 * channels, bias=qkv_bias)
        self.attn_drop = nn.Dropout(config.attn_drop_rate)
        self.proj = Linear(channels, channels)
        self.proj_drop = nn.Dropout(config.drop_rate)

    def forward(self, x: Tensor, grid: WindowGrid) -> Tensor:
        """Map `(N, H, W, C)` to the same shape, attending within the windows of `grid`."""
        params, qkv = self.compute_attention_params(), self.qkv(x)
        if self.qkv.bias is None:
            qkv = qkv + params.qkv_bias.to(qkv.dtype)
        return self.proj_drop(self.proj(window_attention(qkv, params, grid, self.backend)))

    def compute_attention_params(self) -> AttentionParams:
        """Return the inputs of attention that derive from the current parameters."""
        raise NotImplementedError

    @property
    def dropout_p(self) -> float:
        """The probability of dropping an attention weight in the current mode."""
        return self.attn_drop.p if self.attn_drop.training else 0.0

    def _get_zero_bias(self) -> Tensor:
        return self.qkv.weight.new_zeros(3 * self.num_heads * self.head_dim)


class WindowAttentionV1(WindowAttention):
    """Scaled dot-product logits, and a learned bias for each relative position."""

    def __init__(self, config: SwinConfig, stage: int) -> None:
        super().__init__(config, stage, config.qkv_bias)
        window = self.window_size
        self.scale = config.qk_scale or self.head_dim**-0.5
        table = torch.empty((2 * window - 1) ** 2, self.num_heads)
        self.relative_position_bias_table = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))
        # Never read: it is stored so that mmdet's backbone loads our checkpoints strictly.
        index = build_relative_position_index((window, window), window, table.device)
        self.register_buffer("relative_position_index", index)

    def compute_attention_params(self) -> AttentionParams:
        qkv_bias = self._get_zero_bias() if self.qkv.bias is None else self.qkv.bias
        table = self.relative_position_bias_table
        return AttentionParams(qkv_bias, table, None, self.scale, self.window_size, self.dropout_p)


class WindowAttentionV2(WindowAttention):
    """Scaled cosine logits, and a bias that an MLP computes from log-spaced relative positions."""

    pretrained_window: Tensor

    def __init__(self, config: SwinConfig, stage: int) -> None:
        super().__init__(config, stage, qkv_bias=False)
        channels = config.get_channels(stage)
        self.q_bias = nn.Parameter(torch.zeros(channels)) if config.qkv_bias else None
        self.v_bias = nn.Parameter(torch.zeros(channels)) if config.qkv_bias else None
        self.logit_scale = nn.Parameter(torch.full((self.num_heads, 1, 1), math.log(10)))
        self.cpb_mlp = nn.Sequential(
            nn.Linear(2, 512), nn.ReLU(inplace=True), nn.Linear(512, self.num_heads, bias=False)
        )
        # Saved with the weights, because it cannot be inferred from them.
        self.register_buffer("pretrained_window", torch.tensor(config.get_pretrained_window(stage)))

    def compute_attention_params(self) -> AttentionParams:
        if self.q_bias is None or self.v_bias is None:
            qkv_bias = self._get_zero_bias()
        else:
            qkv_bias = torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])
        scale = promote_to_float32(self.logit_scale.flatten()).clamp(max=math.log(100)).exp()
        # As in the paper, the bias lies between 0 and 16.
        table = 16 * self.cpb_mlp(self._get_log_coords(scale.dtype)).to(scale.dtype).sigmoid()
        return AttentionParams(qkv_bias, table, scale, 1.0, self.window_size, self.dropout_p)

    def _get_log_coords(self, dtype: torch.dtype) -> Tensor:
        """Return the `((2 * window - 1) ** 2, 2)` log-spaced offsets, computed in `dtype`."""
        # The paper scales the pretrained window's offsets to ±8, then takes log(1 + x) / log(8).
        limit, device = 8 * (self.window_size - 1), self.logit_scale.device
        offsets = torch.arange(-limit, limit + 1, 8, device=device, dtype=dtype)
        offsets = offsets / (self.pretrained_window - 1).clamp(min=1)
        coords = (offsets.sign() * offsets.abs().log1p() / math.log(8)).to(self.logit_scale.dtype)
        return torch.stack(torch.meshgrid(coords, coords, indexing="ij"), -1).flatten(0, 1)


class ShiftedWindowAttention(nn.Module):
    """Window attention on a feature map that is zero-padded to whole windows and then shifted.

    Args:
        shifted: whether to shift the windows by half their size.
        shrink_window: along an axis no longer than the window, whether to shrink the window to it
            and not shift, as the published classifiers do.
    """

    def __init__(self, config: SwinConfig, stage: int, shifted: bool, shrink_window: bool) -> None:
        super().__init__()
        is_v2 = config.architecture.version == 2
        self.w_msa = (WindowAttentionV2 if is_v2 else WindowAttentionV1)(config, stage)
        self.window_size = config.architecture.window_size
        self.shift_size = self.window_size // 2 if shifted else 0
        self.shrink_window = shrink_window

    def forward(self, x: Tensor) -> Tensor:
        return self.w_msa(x, self.get_grid(x))

    def get_grid(self, x: Tensor) -> WindowGrid:
        """Return the windows of the `(N, H, W, C)` feature map `x`."""
        batch, height, width, _ = x.shape
        window, shift = self.window_size, self.shift_size
        if not self.shrink_window:
            return WindowGrid(batch, height, width, (window, window), (shift, shift))
        shifts = (shift if height > window else 0, shift if width > window else 0)
        return WindowGrid(batch, height, width, (min(height, window), min(width, window)), shifts)


class FFN(nn.Module):
    """A two-layer MLP on each token."""

    def __init__(self, config: SwinConfig, channels: int) -> None:
        super().__init__()
        hidden_channels = int(config.mlp_ratio * channels)
        self.layers = nn.Sequential(
            nn.Sequential(
                Linear(channels, hidden_channels), nn.GELU(), nn.Dropout(config.drop_rate)
            ),
            Linear(hidden_channels, channels),
            nn.Dropout(config.drop_rate),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class DropPath(nn.Module):
    """Stochastic depth. A seed drops the same samples as in mmdet."""

    def __init__(self, drop_prob: float) -> None:
        super().__init__()
        self.drop_prob = drop_prob

    @property
    def keep_prob(self) -> float:
        return 1 - self.drop_prob

    def forward(self, x: Tensor) -> Tensor:
        noise = self.draw_noise(x)
        if noise is None:
            return x
        return x / self.keep_prob * (self.keep_prob + noise).floor().to(x.dtype)

    def draw_noise(self, x: Tensor) -> Tensor | None:
        """Return `(N, 1, 1, 1)` uniform values, one per sample, or None if all are kept."""
        if not (self.training and self.drop_prob):
            return None
        # Half precision is too coarse for the probability.
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        return torch.rand(x.shape[0], 1, 1, 1, dtype=dtype, device=x.device)


class SwinBlock(nn.Module):
    """Window attention and an FFN, each on a residual branch: pre-norm in V1, post-norm in V2."""

    def __init__(
        self, config: SwinConfig, stage: int, shifted: bool, drop_prob: float, shrink_window: bool
    ) -> None:
        super().__init__()
        channels = config.get_channels(stage)
        self.post_norm = config.architecture.version == 2
        self.norm1 = build_norm(config, channels)
        self.attn = ShiftedWindowAttention(config, stage, shifted, shrink_window)
        self.norm2 = build_norm(config, channels)
        self.ffn = FFN(config, channels)
        self.drop_path = DropPath(drop_prob)

    def forward(self, x: Tensor) -> Tensor:
        if self.post_norm:
            x = x + self.drop_path(self.norm1(self.attn(x)))
            return x + self.drop_path(self.norm2(self.ffn(x)))
        x = x + self.drop_path(self.attn(self.norm1(x)))
        return x + self.drop_path(self.ffn(self.norm2(x)))


class SwinStage(nn.Module):
    """The blocks at one resolution. `downsample` maps their output to the next stage's input.

    Args:
        drop_probs: the stochastic depth of each block.
    """

    def __init__(
        self, config: SwinConfig, stage: int, drop_probs: list[float], shrink_window: bool
    ) -> None:
        super().__init__()
        self.backend, self.with_cp = config.attention, config.with_cp
        self.blocks = nn.ModuleList(
            record_structure(SwinBlock(config, stage, index % 2 == 1, drop_prob, shrink_window))
            for index, drop_prob in enumerate(drop_probs)
        )
        is_last = stage == len(config.architecture.depths) - 1
        self.downsample = None if is_last else record_structure(PatchMerging(config, stage))

    def forward(self, x: Tensor) -> Tensor:
        return run_blocks(self.blocks, x, self.backend, self.with_cp)
