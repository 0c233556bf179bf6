"""The configuration of a Swin model, under mmdet's option names, and its validation."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from swin_det.errors import ConfigError, format_suggestion
from swin_det.model_zoo import Architecture, get_architecture
from swin_det.ops.attention import BACKENDS

MAX_WINDOW_SIZE = 64  # Twice the largest published. Memory grows with its fourth power.
_ARCHITECTURE_FIELDS = ("version", "embed_dims", "depths", "num_heads", "window_size")
_RESNET_OPTIONS = ("num_stages", "norm_eval", "style", "dcn", "stage_with_dcn", "plugins")

WeightsSource = str | os.PathLike[str]
InitConfig = Mapping[str, Any] | Sequence[Mapping[str, Any]] | None

_FOREIGN_OPTION_HINTS = dict(
    weights="Use pretrained='imagenet', or pretrained=FILE.",
    output_stride="Swin has no dilated mode: use a decoder that takes a map of stride 32.",
)


@dataclasses.dataclass(frozen=True)
class SwinConfig:
    """Everything that defines a model. `docs/backbone.md` describes each field."""

    architecture: Architecture
    in_channels: int = 3
    patch_size: int = 4
    mlp_ratio: float = 4
    strides: Sequence[int] | None = None
    out_indices: Sequence[int] | None = None
    qkv_bias: bool = True
    qk_scale: float | None = None
    patch_norm: bool = True
    drop_rate: float = 0.0
    attn_drop_rate: float = 0.0
    drop_path_rate: float = 0.1
    use_abs_pos_embed: bool = False
    pretrain_img_size: int | Sequence[int] = 224
    pretrained_window_sizes: Sequence[int] | None = None
    act_cfg: Mapping[str, Any] | None = None
    norm_cfg: Mapping[str, Any] | None = None
    with_cp: bool = False
    frozen_stages: int = -1
    attention: str = "auto"
    convert_weights: bool = False  # No effect: a file's layout is recognized from its keys.

    def __post_init__(self) -> None:
        _check_architecture(self.architecture)
        self._check_stages()
        self._check_layers()

    @property
    def output_stages(self) -> tuple[int, ...]:
        """The stages whose maps are returned, in order."""
        stages = range(len(self.architecture.depths))
        return tuple(i for i in stages if self.out_indices is None or i in self.out_indices)

    @property
    def norm_eps(self) -> float:
        """The epsilon of every layer norm."""
        return (self.norm_cfg or {}).get("eps", 1e-5)

    def get_channels(self, stage: int) -> int:
        """Return the channel count of a stage."""
        return self.architecture.embed_dims * 2**stage

    def get_pretrained_window(self, stage: int) -> int:
        """Return the window that V2's offsets are scaled by. The authors write 0 for "its own"."""
        sizes = self.pretrained_window_sizes
        return (sizes[stage] if sizes else 0) or self.architecture.window_size

    def _check_stages(self) -> None:
        stages = len(self.architecture.depths)
        if self.out_indices is not None:
            _require(
                _are_integers(self.out_indices, 0) and max(self.out_indices) < stages,
                f"out_indices={self.out_indices!r} must list stages from 0 to {stages - 1}.",
            )
        _require(
            _are_integers([self.frozen_stages], -1) and self.frozen_stages <= stages,
            f"frozen_stages={self.frozen_stages!r} must be from -1 (none) to {stages}.",
        )
        strides = (self.patch_size, *[2] * (stages - 1))
        _require(
            self.strides is None
            or (_are_integers(self.strides, 1) and tuple(self.strides)[:stages] == strides),
            f"strides={self.strides!r} is not supported: patches do not overlap and merging halves "
            f"the map. Use strides={strides} or leave it out.",
        )
        if (sizes := self.pretrained_window_sizes) is not None:
            _require(
                self.architecture.version == 2,
                "pretrained_window_sizes is for V2 only. Leave it out, or choose a swinv2 arch.",
            )
            _require(
                _are_integers(sizes, 0) and len(sizes) == stages,
                f"pretrained_window_sizes={sizes!r} must give {stages} windows, one a stage.",
            )

    def _check_layers(self) -> None:
        for name in ("in_channels", "patch_size"):
            value = getattr(self, name)
            _require(_are_integers([value], 1), f"{name}={value!r} must be a positive integer.")
        _require(
            isinstance(self.mlp_ratio, int | float) and self.mlp_ratio * self.get_channels(0) >= 1,
            f"mlp_ratio={self.mlp_ratio!r} must be a positive number.",
        )
        for name in ("drop_rate", "attn_drop_rate", "drop_path_rate"):
            value = getattr(self, name)
            _require(
                isinstance(value, int | float) and 0 <= value < 1,
                f"{name}={value!r} must be at least 0 and less than 1.",
            )
        _require(
            self.act_cfg in (None, {"type": "GELU"}),
            f"act_cfg={self.act_cfg!r} is not supported. Use dict(type='GELU') or leave it out.",
        )
        _require(
            not self.norm_cfg or _is_trainable_layer_norm(self.norm_cfg),
            f"norm_cfg={self.norm_cfg!r} is not supported. Use dict(type='LN'), with any eps.",
        )
        _require(
            self.qk_scale is None or self.architecture.version == 1,
            "qk_scale is for V1 only: V2 learns its scale. Leave it out.",
        )
        _require(
            self.attention in BACKENDS,
            f"Unknown attention path {self.attention!r}. "
            f"{format_suggestion(str(self.attention), BACKENDS)}",
        )


def resolve_config(arch: str, keywords: Mapping[str, Any]) -> SwinConfig:
    """Return the validated config of `arch`, with the fields in `keywords` overridden."""
    known = [*_ARCHITECTURE_FIELDS, *(field.name for field in dataclasses.fields(SwinConfig)[1:])]
    if unknown := [name for name in keywords if name not in known]:
        hint = format_suggestion(unknown[0], ["arch", "pretrained", *known])
        hint = _FOREIGN_OPTION_HINTS.get(unknown[0], hint)
        if len(unknown) > 1 or unknown[0] in _RESNET_OPTIONS:
            hint = (
                "If the config inherits another backbone, such as a ResNet, discard its options: "
                "backbone=dict(_delete_=True, type='SwinBackbone', pretrained='imagenet'), with "
                f"the neck's in_channels='auto'. Otherwise, {hint[0].lower()}{hint[1:]}"
            )
        raise ConfigError(f"Unknown backbone option {unknown[0]!r}. {hint}")
    overrides: dict[str, Any] = {
        name: tuple(v) if isinstance(v, list) else v for name, v in keywords.items()
    }
    architecture: dict[str, Any] = {
        name: overrides.pop(name) for name in _ARCHITECTURE_FIELDS if name in overrides
    }
    return SwinConfig(dataclasses.replace(get_architecture(arch), **architecture), **overrides)


def resolve_weights_source(
    pretrained: WeightsSource | None, init_cfg: InitConfig
) -> WeightsSource | None:
    """Return the weights that `pretrained` or `init_cfg` names, or None for random weights."""
    if not init_cfg:
        return pretrained
    first, *others = init_cfg if isinstance(init_cfg, list | tuple) else [init_cfg]
    if not isinstance(first, Mapping):
        raise ConfigError(f"init_cfg={init_cfg!r} must be a dict. For a path, use pretrained=.")
    init_type = first.get("type", "")
    if init_type is None and not others:  # mmdet's test_robustness.py disables it this way.
        return pretrained
    is_pretrained = getattr(init_type, "__name__", init_type) in ("Pretrained", "PretrainedInit")
    if others or not is_pretrained or not first.get("checkpoint"):
        raise ConfigError(
            "SwinBackbone's init_cfg must be dict(type='Pretrained', checkpoint=...), "
            f"or None for random weights; got {init_cfg}."
        )
    if (first.get("prefix") or "backbone").rstrip(".") not in ("backbone", "module.backbone"):
        raise ConfigError(
            f"SwinBackbone cannot select weights by init_cfg's prefix {first['prefix']!r}. "
            "It finds them under the usual prefixes by itself: remove the option."
        )
    if pretrained not in (None, "imagenet", first["checkpoint"]):
        raise ConfigError(
            f"The backbone names two sources of weights: pretrained={pretrained!r} and init_cfg's "
            f"{first['checkpoint']!r}. Set one of the two options to None."
        )
    return first["checkpoint"]


def _check_architecture(architecture: Architecture) -> None:
    _require(architecture.version in (1, 2), f"version={architecture.version!r} must be 1 or 2.")
    _require(
        _are_integers([architecture.window_size], 1)
        and architecture.window_size <= MAX_WINDOW_SIZE,
        f"window_size={architecture.window_size!r} must be an integer from 1 to {MAX_WINDOW_SIZE}.",
    )
    _require(
        _are_integers(architecture.depths, 1)
        and _are_integers(architecture.num_heads, 1)
        and len(architecture.num_heads) >= len(architecture.depths),
        f"depths={architecture.depths!r} and num_heads={architecture.num_heads!r} must each "
        "give a positive number for every stage.",
    )
    _require(
        _are_integers([architecture.embed_dims], 1)
        and all(
            architecture.embed_dims * 2**i % heads == 0
            for i, heads in enumerate(architecture.num_heads)
        ),
        f"embed_dims={architecture.embed_dims!r}, doubled at each stage, must be a multiple of "
        f"num_heads={architecture.num_heads!r}.",
    )


def _is_trainable_layer_norm(norm_cfg: Any) -> bool:
    return (
        isinstance(norm_cfg, Mapping)
        and set(norm_cfg) <= {"type", "eps", "requires_grad"}
        and norm_cfg.get("type") == "LN"
        and norm_cfg.get("requires_grad", True)
    )


def _are_integers(values: Any, minimum: int) -> bool:
    """Return whether `values` lists one or more integers, none below `minimum`."""
    is_sequence = isinstance(values, Sequence) and len(values) > 0
    return is_sequence and all(isinstance(value, int) and value >= minimum for value in values)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ConfigError(message)
