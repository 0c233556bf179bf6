"""The Swin Transformer as a detection backbone and as an image classifier."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import calculate_drop_path_rates
from torch import Tensor, nn

from swin_det.errors import ConfigError
from swin_det.models.config import (
    InitConfig,
    SwinConfig,
    WeightsSource,
    resolve_config,
    resolve_weights_source,
)
from swin_det.models.layers import PatchEmbed, SwinBlock, SwinStage, WindowAttention, build_norm
from swin_det.ops.attention import selects_triton
from swin_det.ops.execution import get_matmul_dtype
from swin_det.ops.executor import record_structure, run_patch_embed, run_patch_merging


class SwinTransformerBase(nn.Module):
    """The patch embedding, the stages and the output norms.

    Args:
        shrink_window: see `ShiftedWindowAttention`.
    """

    def __init__(self, config: SwinConfig, shrink_window: bool) -> None:
        super().__init__()
        self.config = config
        self.architecture = config.architecture
        self.out_indices = config.output_stages
        self.frozen_stages = config.frozen_stages
        self.patch_embed = record_structure(PatchEmbed(config))
        self.absolute_pos_embed = None
        if config.use_abs_pos_embed:
            rows, columns = self.absolute_grid
            embedding = torch.empty(1, rows * columns, config.get_channels(0))
            self.absolute_pos_embed = nn.Parameter(nn.init.trunc_normal_(embedding, std=0.02))
        self.drop_after_pos = nn.Dropout(config.drop_rate)
        depths = list(self.architecture.depths)
        rates: Any = calculate_drop_path_rates(config.drop_path_rate, depths, stagewise=True)
        self.stages = nn.ModuleList(
            SwinStage(config, index, stage_rates, shrink_window)
            for index, stage_rates in enumerate(rates)
        )
        for index in self.out_indices:
            self.add_module(f"norm{index}", build_norm(config, config.get_channels(index)))

    def forward_features(self, images: Tensor) -> list[Tensor]:
        """Return the normalized `(N, h, w, C)` output of each stage in `out_indices`."""
        self._check_images(images)
        x = run_patch_embed(self.patch_embed, images)
        if self.absolute_pos_embed is not None:
            grid = self.absolute_pos_embed.unflatten(1, self.absolute_grid).permute(0, 3, 1, 2)
            x = x + F.interpolate(grid, x.shape[1:3], mode="bicubic").permute(0, 2, 3, 1)
        x = self.drop_after_pos(x)
        features = []
        for index, stage in enumerate(self.stages):
            x = stage(x)
            if index in self.out_indices:
                features.append(getattr(self, f"norm{index}")(x))
            if index == self.out_indices[-1]:
                break
            x = run_patch_merging(stage.downsample, x, self.config.attention)
        return features

    @property
    def absolute_grid(self) -> tuple[int, int]:
        """The rows and columns of the absolute position embedding."""
        size = self.config.pretrain_img_size
        sides = [size] if isinstance(size, int) else size
        return sides[0] // self.config.patch_size, sides[-1] // self.config.patch_size

    def load_pretrained(self, source: WeightsSource) -> None:
        """Load a file, a URL, a Hugging Face repository or "imagenet", in any Swin layout."""
        from swin_det.checkpoint import load_pretrained

        if isinstance(source, bool):
            raise ConfigError(f"pretrained={source} names no weights. Use 'imagenet', or None.")
        load_pretrained(self, self.architecture, source, self.config.pretrained_window_sizes)

    def attention_path(self, device: torch.device | str) -> str:
        """Return "triton" or "portable": the attention selected on `device` in the current mode."""
        device = torch.device(device)
        for layer in self.modules():
            if isinstance(layer, WindowAttention):
                dtype = get_matmul_dtype(layer.qkv.weight.dtype, device)
                shape = layer.head_dim, layer.window_size
                if selects_triton(layer.backend, device, dtype, *shape, layer.dropout_p > 0):
                    return "triton"
        return "portable"

    def no_weight_decay(self) -> set[str]:
        """Return the names of the parameters that the published recipes do not decay."""
        keys = ("norm", "absolute_pos_embed", "position_bias_table", "cpb_mlp", "logit_scale")
        return {name for name, _ in self.named_parameters() if any(key in name for key in keys)}

    def train(self, mode: bool = True) -> "SwinTransformerBase":
        """Set the training mode, keeping the frozen stages in evaluation mode."""
        super().train(mode)
        for module in self._iter_frozen_modules():
            module.eval().requires_grad_(False)
        if self.frozen_stages >= 0 and self.absolute_pos_embed is not None:
            self.absolute_pos_embed.requires_grad_(False)
        return self

    def _iter_frozen_modules(self) -> Iterator[nn.Module]:
        if self.frozen_stages >= 0:
            yield from (self.patch_embed, self.drop_after_pos)
        for index in range(self.frozen_stages):
            yield self.stages[index]
            if index in self.out_indices:
                yield self.get_submodule(f"norm{index}")

    def _init_parameters(self, pretrained: WeightsSource | None) -> None:
        """Initialize every layer. A subclass calls this after it has added its own."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
                # The papers truncate at ±2, a hundred standard deviations, which changes nothing.
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif isinstance(module, SwinBlock) and module.post_norm:
                nn.init.zeros_(module.norm1.weight)
                nn.init.zeros_(module.norm2.weight)
        # Layers after the last output never run, and DDP would wait for their gradients.
        last = self.out_indices[-1]
        for unused in (self.stages[last].downsample, *self.stages[last + 1 :]):
            if isinstance(unused, nn.Module):
                unused.requires_grad_(False)
        self.train()
        if pretrained is not None:
            self.load_pretrained(pretrained)

    def _check_images(self, images: Tensor) -> None:
        channels = self.config.in_channels
        if not isinstance(images, Tensor):
            raise ConfigError(f"Expected an (N, C, H, W) tensor, got {type(images).__name__}.")
        if images.ndim != 4 or images.shape[1] != channels:
            raise ConfigError(
                f"Expected images of shape (N, {channels}, H, W), got "
                f"{tuple(images.shape)}. Put the channels second, or set in_channels."
            )
        if images.numel() == 0:
            raise ConfigError(f"Expected at least one image and pixel, got {tuple(images.shape)}.")
        if not images.is_floating_point():
            raise ConfigError(
                f"Expected floating-point images, got {images.dtype}. Convert them, and normalize "
                "them with the mean and standard deviation that the weights were trained with."
            )


class SwinBackbone(SwinTransformerBase):
    """Swin V1 or V2 as a multi-scale backbone, for images of any size.

    Args:
        arch: `swin_{t,s,b,l}` or `swinv2_{t,s,b,l}`.
        pretrained: a file, a URL, a Hugging Face repository or `"imagenet"`.
        init_cfg: mmdet's form of `pretrained`, `dict(type="Pretrained", checkpoint=...)`.
        **options: those of mmdet's `SwinTransformer`, and the others in `docs/backbone.md`.

    Attributes:
        channels: the channel count of each output.
        strides: the stride of each output, in pixels.
    """

    def __init__(
        self,
        arch: str = "swin_t",
        *,
        pretrained: WeightsSource | None = None,
        init_cfg: InitConfig = None,
        **options: Any,
    ) -> None:
        super().__init__(resolve_config(arch, options), shrink_window=False)
        self.channels = tuple(self.config.get_channels(index) for index in self.out_indices)
        self.strides = tuple(self.config.patch_size * 2**index for index in self.out_indices)
        self._init_parameters(resolve_weights_source(pretrained, init_cfg))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map `(N, in_channels, H, W)` images to channels-last `(N, C, h, w)` feature maps."""
        return tuple(x.permute(0, 3, 1, 2) for x in self.forward_features(images))

    def allow_autocast_outputs(self) -> None:
        """Let the GPU's output norms write the autocast dtype and not float32.

        This saves a cast and changes no result if only convolutions or linear layers read the
        outputs, as in an FPN.
        """
        for index in self.out_indices:
            getattr(self, f"norm{index}").feeds_matmul = True


class SwinClassifier(SwinTransformerBase):
    """Swin V1 or V2 with a classification head.

    As in the published classifiers, a window shrinks to a feature map no larger than it, and does
    not shift there.

    Args:
        num_classes: the number of logits.
        arch, pretrained, **options: as for `SwinBackbone`, except `out_indices`.
    """

    def __init__(
        self,
        arch: str = "swin_t",
        num_classes: int = 1000,
        *,
        pretrained: WeightsSource | None = None,
        **options: Any,
    ) -> None:
        if "out_indices" in options:
            raise ConfigError("A classifier has no out_indices. Use SwinBackbone for feature maps.")
        if not isinstance(num_classes, int) or num_classes < 1:
            raise ConfigError(f"num_classes={num_classes!r} must be a positive integer.")
        last = resolve_config(arch, options).output_stages[-1]
        config = resolve_config(arch, {**options, "out_indices": [last]})
        super().__init__(config, shrink_window=True)
        self.num_classes = num_classes
        self.head = nn.Linear(config.get_channels(last), num_classes)
        self._init_parameters(pretrained)

    def forward(self, images: Tensor) -> Tensor:
        """Map `(N, in_channels, H, W)` images to `(N, num_classes)` logits."""
        (x,) = self.forward_features(images)
        return self.head(x.mean((1, 2)))
