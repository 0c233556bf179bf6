"""Importing this module registers each architecture with timm, as `swin_det_<arch>`."""

from collections.abc import Callable, Sequence
from typing import Any

from timm.models import (
    FeatureInfo,
    generate_default_cfgs,
    register_model,
    resolve_pretrained_cfg,
)
from torch import Tensor, nn

from swin_det.errors import ConfigError
from swin_det.model_zoo import ARCHITECTURES, get_imagenet_weights
from swin_det.models import SwinBackbone, SwinClassifier
from swin_det.models.config import resolve_config

PREFIX = "swin_det_"

_PREVIOUS_GROUP = (99999,)  # The ordinal by which timm adds parameters to the preceding group.

# `register_model` reads this attribute of the module.
default_cfgs = generate_default_cfgs(
    {
        PREFIX + name: dict(
            hf_hub_id=get_imagenet_weights(architecture),
            input_size=(3, 32 * architecture.window_size, 32 * architecture.window_size),
            crop_pct=0.9,
            first_conv="patch_embed.projection",
            classifier="head",
        )
        for name, architecture in ARCHITECTURES.items()
    }
)


class _TimmMethods:
    stages: nn.ModuleList

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """Return the patterns that group parameters into layers, as timm's own Swin groups them."""
        merging = [
            (rf"^stages\.{index}\.downsample", (index + 1,) if coarse else (index + 1, 0))
            for index in range(len(self.stages))
        ]
        blocks = r"^stages\.(\d+)" if coarse else r"^stages\.(\d+)\.blocks\.(\d+)"
        norms = [] if coarse else [(r"^norm", _PREVIOUS_GROUP)]
        return dict(
            stem=r"^patch_embed|^absolute_pos_embed", blocks=[*merging, (blocks, None), *norms]
        )

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Set `with_cp`."""
        for stage in self.stages:
            stage.with_cp = enable  # type: ignore[assignment]


class TimmFeatures(_TimmMethods, SwinBackbone):
    """A `SwinBackbone` with the interface of timm's `features_only=True` models.

    Args:
        out_indices: the stages to return. Negative values count from the last, and an integer n
            selects the last n.
    """

    output_fmt = "NCHW"

    def __init__(
        self, arch: str, out_indices: int | Sequence[int] | None = None, **options: Any
    ) -> None:
        config = resolve_config(arch, {k: v for k, v in options.items() if k != "pretrained"})
        stages = config.output_stages
        if isinstance(out_indices, int):
            out_indices = range(-out_indices, 0)
        if out_indices is not None:
            out_indices = [index + len(stages) if index < 0 else index for index in out_indices]
        super().__init__(arch, out_indices=out_indices, **options)
        levels = [
            dict(
                num_chs=config.get_channels(index),
                reduction=config.patch_size * 2**index,
                module=f"stages.{index}",
            )
            for index in stages
        ]
        self.feature_info = FeatureInfo(levels, self.out_indices)

    def forward(self, images: Tensor) -> list[Tensor]:  # type: ignore[override]
        """Map `(N, in_chans, H, W)` images to a list of `(N, C, h, w)` feature maps."""
        return list(super().forward(images))


class TimmClassifier(_TimmMethods, SwinClassifier):
    """A `SwinClassifier` with the interface of timm's classifiers.

    Args:
        num_classes: the number of logits. With 0, the output is the pooled features.
        head_drop_rate: the dropout before the head.
    """

    output_fmt = "NHWC"

    def __init__(
        self, arch: str, num_classes: int = 1000, head_drop_rate: float = 0.0, **options: Any
    ) -> None:
        super().__init__(arch, num_classes or 1000, **options)
        self.num_features = self.head_hidden_size = self.head.in_features
        self.head_drop = nn.Dropout(head_drop_rate)
        if num_classes == 0:
            self.reset_classifier(0)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Tensor:  # type: ignore[override]
        """Return the last stage's normalized `(N, h, w, C)` output."""
        return super().forward_features(images)[0]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Pool `(N, h, w, C)` features and, unless `pre_logits`, classify them."""
        x = self.head_drop(x.mean((1, 2)))
        return x if pre_logits else self.head(x)

    def get_classifier(self) -> nn.Module:
        """Return the head."""
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        """Replace the head by a randomly initialized one, or remove it if `num_classes` is 0."""
        head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()
        self.num_classes = num_classes
        self.add_module("head", head.to(self.patch_embed.projection.weight))


def _build_model(
    arch: str,
    pretrained: bool = False,
    *,
    features_only: bool = False,
    num_classes: int = 1000,
    in_chans: int = 3,
    drop_rate: float = 0.0,
    proj_drop_rate: float = 0.0,
    img_size: Any = None,  # Accepted because timm's Swin needs it. Any size works here.
    cache_dir: Any = None,
    pretrained_cfg: Any = None,
    pretrained_cfg_overlay: Any = None,
    **options: Any,
) -> nn.Module:
    """Translate timm's arguments. As in timm, `drop_rate` applies to the head only."""
    if pretrained and cache_dir is not None:
        raise ConfigError(f"{PREFIX}{arch} does not support cache_dir. Set HF_HOME instead.")
    name = PREFIX + arch
    config = resolve_pretrained_cfg(name, pretrained_cfg, pretrained_cfg_overlay)
    # "imagenet" also takes the window size into account.
    is_default = config.hf_hub_id == default_cfgs[name].default.hf_hub_id
    source = config.file or config.url or ("imagenet" if is_default else config.hf_hub_id)
    options |= dict(
        pretrained=source if pretrained else None, in_channels=in_chans, drop_rate=proj_drop_rate
    )
    model: Any
    if features_only:
        model = TimmFeatures(arch, **options)
    else:
        model = TimmClassifier(arch, num_classes, drop_rate, **options)
    model.pretrained_cfg = model.default_cfg = config.to_dict()
    return model


def _make_entrypoint(arch: str) -> Callable[..., nn.Module]:
    def entrypoint(pretrained: bool = False, **arguments: Any) -> nn.Module:
        return _build_model(arch, pretrained, **arguments)

    entrypoint.__name__ = entrypoint.__qualname__ = PREFIX + arch
    return entrypoint


# `register_model` adds each name to `__all__`, so each must be an attribute of the module.
globals().update({PREFIX + arch: register_model(_make_entrypoint(arch)) for arch in ARCHITECTURES})
