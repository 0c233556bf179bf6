"""Narrow models of each reference library with random parameters, and their swin-det versions."""

import torch

from swin_det.models import SwinBackbone, SwinClassifier

WIDTH, DEPTHS, HEADS, CLASSES = 8, (2, 2, 2, 2), (1, 2, 2, 4), 5
SHAPE = dict(embed_dims=WIDTH, depths=DEPTHS, num_heads=HEADS)
ARCH = {1: "swin_t", 2: "swinv2_t"}


def randomize_parameters(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1 or name.endswith(("table", "logit_scale")):
                parameter.copy_(0.5 * noise + name.endswith("weight"))
            else:
                parameter.copy_(noise / parameter[0].numel() ** 0.5)
    model.eval()  # mmdet's Swin returns None from this.
    return model


def generate_batch(height, width=None, channels=3):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(1, channels, height, width or height, generator=generator)


def build_backbone(version=1, **options):
    return SwinBackbone(ARCH[version], **{**SHAPE, "window_size": 4, **options}).eval()


def build_classifier(version=1, **options):
    options = {**SHAPE, "window_size": 4, "num_classes": CLASSES, **options}
    return SwinClassifier(ARCH[version], **options).eval()


def build_timm_classifier(version=1, name=None, **options):
    import timm

    name = name or {1: "swin_tiny_patch4_window7_224", 2: "swinv2_tiny_window8_256"}[version]
    shape = dict(embed_dim=WIDTH, depths=DEPTHS, num_heads=HEADS, num_classes=CLASSES)
    options = {**shape, "window_size": 4, "img_size": 128, **options}
    return randomize_parameters(timm.create_model(name, **options))


def build_torchvision_classifier(version=1):
    from torchvision.models import swin_transformer as tv

    v2_modules = dict(block=tv.SwinTransformerBlockV2, downsample_layer=tv.PatchMergingV2)
    shape = [4, 4], WIDTH, list(DEPTHS), list(HEADS), [4, 4]
    return randomize_parameters(
        tv.SwinTransformer(*shape, num_classes=CLASSES, **(v2_modules if version == 2 else {}))
    )


def build_transformers_model(class_name, **options):
    import transformers

    model_class = getattr(transformers, class_name)
    shape = dict(embed_dim=WIDTH, depths=list(DEPTHS), num_heads=list(HEADS), num_labels=CLASSES)
    options = {**shape, "window_size": 4, "image_size": 128, **options}
    return randomize_parameters(model_class(model_class.config_class(**options)))


def build_mmdet_backbone(**options):
    from mmdet.registry import MODELS

    options = {**SHAPE, "window_size": 4, **options}
    return randomize_parameters(MODELS.build(dict(type="SwinTransformer", **options)))


def to_original_layout(timm_model):
    """A timm classifier's weights as the authors' code saves them, derived buffers included."""
    weights = {}
    for key, value in (dict(timm_model.named_buffers()) | timm_model.state_dict()).items():
        for stage in (1, 2, 3):
            key = key.replace(f"layers.{stage}.downsample", f"layers.{stage - 1}.downsample")
        weights[key.replace("head.fc.", "head.")] = value
    return {key: value for key, value in weights.items() if not key.endswith("k_bias")}


def save_checkpoint(content, path):
    torch.save(content, path)
    return path


def assert_close(actual, reference):
    torch.testing.assert_close(actual, reference, rtol=1e-4, atol=1e-4)
