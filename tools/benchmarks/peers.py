"""Each library's Swin as a backbone, with its default settings and our weights."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swin_det import SwinBackbone
from swin_det.checkpoint.layouts import convert_state_dict
from swin_det.model_zoo import Architecture

Size = tuple[int, int] | None  # None: the size changes from call to call.


class Features(nn.Module):
    """A peer's model, called so that it returns (N, C, h, w) maps."""

    def __init__(self, model: nn.Module, call: Callable[[Any, Tensor], Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.call(self.model, images))


def _build_mmdet(architecture: Architecture, size: Size) -> Features:
    from mmdet.models import SwinTransformer

    model = SwinTransformer(
        embed_dims=architecture.embed_dims,
        depths=architecture.depths,
        num_heads=architecture.num_heads,
        window_size=architecture.window_size,
        drop_path_rate=0,
    )
    return Features(model, lambda model, images: model(images))


def _build_timm(architecture: Architecture, size: Size) -> Features:
    from timm.models import SwinTransformer, SwinTransformerV2

    # Told the size, timm computes its masks once.
    model = (SwinTransformer if architecture.version == 1 else SwinTransformerV2)(
        img_size=size or 1024,
        strict_img_size=size is not None,
        always_partition=True,
        embed_dim=architecture.embed_dims,
        depths=architecture.depths,
        num_heads=architecture.num_heads,
        window_size=architecture.window_size,
        drop_path_rate=0,
        num_classes=0,
    )
    return Features(model, lambda model, x: model.forward_intermediates(x, intermediates_only=True))


def _build_torchvision(architecture: Architecture, size: Size) -> Features:
    from torchvision.models import swin_transformer as swin

    v2 = {"block": swin.SwinTransformerBlockV2, "downsample_layer": swin.PatchMergingV2}
    model = swin.SwinTransformer(
        [4, 4],
        architecture.embed_dims,
        list(architecture.depths),
        list(architecture.num_heads),
        [architecture.window_size] * 2,
        stochastic_depth_prob=0,
        **(v2 if architecture.version == 2 else {}),
    )
    del model.head

    def stages(model: Any, x: Tensor) -> list[Tensor]:
        maps = []
        for index in range(0, len(model.features), 2):
            x = model.features[index + 1](model.features[index](x))
            maps.append(x.permute(0, 3, 1, 2))
        return maps

    return Features(model, stages)


def _build_transformers(architecture: Architecture, size: Size) -> Features:
    import transformers

    family = "Swin" if architecture.version == 1 else "Swinv2"
    config = getattr(transformers, f"{family}Config")(
        image_size=64
        * architecture.window_size,  # Any smaller, and it would shrink the last windows.
        embed_dim=architecture.embed_dims,
        depths=list(architecture.depths),
        num_heads=list(architecture.num_heads),
        window_size=architecture.window_size,
        drop_path_rate=0.0,
        out_indices=[1, 2, 3, 4],
    )
    model = getattr(transformers, f"{family}Backbone")(config)
    return Features(model, lambda model, images: model(images).feature_maps)


PEERS = {
    "mmdet": _build_mmdet,
    "timm": _build_timm,
    "torchvision": _build_torchvision,
    "transformers": _build_transformers,
}


def get_installed_peers(version: int) -> list[str]:
    """The peers that are installed and have this version of Swin."""
    names = [name for name in PEERS if importlib.util.find_spec(name)]
    return [name for name in names if name != "mmdet" or version == 1]


def build(library: str, arch: str, window: int, size: Size, **options: Any) -> nn.Module:
    """`library`'s backbone, or "ours", always with the same weights.

    Stochastic depth is off: we skip the branches it drops, which would randomize the timings.
    """
    torch.manual_seed(0)
    ours = SwinBackbone(arch, window_size=window, drop_path_rate=0, **options)
    for name, parameter in ours.stages.named_parameters():
        if name.endswith("bias") or (".norm" in name and not parameter.any()):
            nn.init.normal_(parameter, std=0.2)  # Zeros would hide a disagreement.
    if library == "ours":
        return ours
    peer = PEERS[library](ours.architecture, size)
    _copy_weights(ours, peer.model)
    return peer


@torch.no_grad()
def _copy_weights(ours: nn.Module, peer: nn.Module) -> None:
    """Invert the checkpoint conversion: number the peer's weights, and convert the numbers."""
    peer_parameters = dict(peer.named_parameters())
    values = nn.utils.parameters_to_vector(peer_parameters.values())
    numbers = torch.arange(len(values), dtype=torch.int32).split(
        [p.numel() for p in peer_parameters.values()]
    )
    numbered = {
        name: n.view_as(p) for (name, p), n in zip(peer_parameters.items(), numbers, strict=True)
    }
    for name, indices in convert_state_dict(numbered)[1].items():
        values[indices] = ours.get_parameter(name)
    for name, parameter in peer_parameters.items():
        parameter.copy_(values[numbered[name]])


def wrap_in_onnx_runtime(model: nn.Module, images: Tensor) -> Callable[[Tensor], Any]:
    """`model`, exported for the size of `images` alone."""
    import onnxruntime

    program = torch.onnx.export(model.eval(), (images,), input_names=["images"], verbose=False)
    assert program is not None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its threads would go on spinning during the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    return partial(_run_session, session)


def _run_session(session: Any, images: Tensor) -> list[Tensor]:
    return [torch.from_numpy(x) for x in session.run(None, {"images": images.numpy()})]
