"""A file written by each library loads with no flag and gives that library's output."""

import pytest
import torch
from safetensors.torch import save_file

from swin_det.errors import CheckpointError
from tests.checkpoint.helpers import (
    assert_close,
    build_backbone,
    build_classifier,
    build_mmdet_backbone,
    build_timm_classifier,
    build_torchvision_classifier,
    build_transformers_model,
    generate_batch,
    save_checkpoint,
    to_original_layout,
)

parametrize_version = pytest.mark.parametrize("version", [1, 2])
FAMILY = {1: "Swin", 2: "Swinv2"}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@parametrize_version
@pytest.mark.parametrize("safe", [True, False], ids=["safetensors", "bin"])
def test_timm_repository(version, safe, tmp_path):
    from timm.models._hub import save_for_hf

    reference = build_timm_classifier(version)
    arguments = dict(window_size=4, img_size=128)
    save_for_hf(reference, tmp_path, model_args=arguments, safe_serialization=safe)
    actual = build_classifier(version, pretrained=tmp_path)
    assert_close(actual(generate_batch(128)), reference(generate_batch(128)))


def test_timm_features_only(tmp_path):
    reference = build_timm_classifier(features_only=True, img_size=256)
    assert "layers_0.blocks.0.norm1.weight" in reference.state_dict()
    actual = build_backbone(pretrained=save_checkpoint(reference.state_dict(), tmp_path / "w.pth"))
    for output, feature in zip(
        actual(generate_batch(256)), reference(generate_batch(256)), strict=True
    ):
        normed = torch.nn.functional.layer_norm(feature, feature.shape[-1:])
        assert_close(output, normed.permute(0, 3, 1, 2))


@parametrize_version
def test_authors_classifier(version, tmp_path):
    from timm.models import swin_transformer, swin_transformer_v2

    reference = build_timm_classifier(version)
    content = {"model": to_original_layout(reference), "epoch": 299}
    assert any(key.endswith("attn_mask") for key in content["model"])
    module = swin_transformer if version == 1 else swin_transformer_v2
    reference.load_state_dict(module.checkpoint_filter_fn(content, reference))
    actual = build_classifier(version, pretrained=save_checkpoint(content, tmp_path / "w.pth"))
    assert_close(actual(generate_batch(128)), reference(generate_batch(128)))


def test_authors_classifier_gives_the_features_of_mmdets_conversion(tmp_path):
    reference = build_mmdet_backbone()
    from mmdet.models.backbones.swin import swin_converter

    weights = to_original_layout(build_timm_classifier())
    converted = swin_converter(weights)
    reference.load_state_dict({k.removeprefix("backbone."): v for k, v in converted.items()}, False)
    actual = build_backbone(pretrained=save_checkpoint({"model": weights}, tmp_path / "w.pth"))
    for stage in range(3):
        getattr(reference, f"norm{stage}").reset_parameters()
    reference.norm3.load_state_dict(
        {"weight": weights["norm.weight"], "bias": weights["norm.bias"]}
    )
    assert_close(actual(generate_batch(75, 101)), reference(generate_batch(75, 101)))


def test_simmim(tmp_path):
    reference = build_timm_classifier(2, num_classes=0)
    weights = {
        "encoder." + key.replace("cpb_mlp", "rpe_mlp"): value
        for key, value in to_original_layout(reference).items()
    }
    weights |= {"encoder.mask_token": torch.ones(1, 1, 8), "decoder.0.weight": torch.ones(3, 64)}
    actual = build_classifier(2, pretrained=save_checkpoint({"model": weights}, tmp_path / "w.pth"))
    assert_close(actual(generate_batch(128)), actual.head(reference(generate_batch(128))))


@parametrize_version
def test_torchvision(version, tmp_path):
    reference = build_torchvision_classifier(version)
    actual = build_classifier(
        version, pretrained=save_checkpoint(reference.state_dict(), tmp_path / "w.pth")
    )
    assert_close(actual(generate_batch(160, 192)), reference(generate_batch(160, 192)))


@parametrize_version
def test_transformers_repository(version, tmp_path):
    reference = build_transformers_model(f"{FAMILY[version]}ForImageClassification")
    reference.save_pretrained(tmp_path)
    actual = build_classifier(version, pretrained=str(tmp_path))
    assert_close(actual(generate_batch(128)), reference(generate_batch(128)).logits)


def test_transformers_module_names_and_absolute_positions(tmp_path):
    reference = build_transformers_model("SwinForImageClassification", use_absolute_embeddings=True)
    path = save_checkpoint(reference.state_dict(), tmp_path / "w.bin")
    actual = build_classifier(pretrained=path, use_abs_pos_embed=True, pretrain_img_size=128)
    assert_close(actual(generate_batch(128)), reference(generate_batch(128)).logits)


def test_transformers_backbone_with_its_output_norms(tmp_path):
    reference = build_transformers_model("SwinBackbone", out_indices=[1, 2, 3, 4])
    reference.save_pretrained(tmp_path)
    actual = build_backbone(pretrained=tmp_path)
    assert_close(actual(generate_batch(75, 101)), reference(generate_batch(75, 101)).feature_maps)


def test_mmdet(tmp_path):
    reference = build_mmdet_backbone()
    save_file(reference.state_dict(), tmp_path / "w.safetensors")
    actual = build_backbone(pretrained=tmp_path / "w.safetensors")
    assert_close(actual(generate_batch(75, 101)), reference(generate_batch(75, 101)))


def test_mmpretrain_v2_with_patch_merging_in_next_stage(tmp_path):
    reference = build_timm_classifier(2)
    converted = build_classifier(
        2, pretrained=save_checkpoint(to_original_layout(reference), tmp_path / "timm.pth")
    )
    weights = {}
    for key, value in converted.state_dict().items():
        for stage in (2, 1, 0):
            key = key.replace(f"{stage}.downsample", f"{stage + 1}.downsample")
        weights[key.replace("head.", "head.fc.") if "head" in key else f"backbone.{key}"] = value
    actual = build_classifier(
        2, pretrained=save_checkpoint({"state_dict": weights}, tmp_path / "w.pth")
    )
    assert_close(actual(generate_batch(128)), reference(generate_batch(128)))


def add_prefix(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


WRAPPERS = {
    "module": lambda w: add_prefix("module.", w),
    "compiled": lambda w: {"model_state_dict": add_prefix("_orig_mod.", w), "loss": torch.ones(())},
    "detector": lambda w: {
        "state_dict": add_prefix("module.backbone.", w) | {"module.neck.norm.weight": torch.ones(2)}
    },
    "nested": lambda w: {"model": {"state_dict": w}},
    "unusual": lambda w: {"teacher": w, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "with_ema": lambda w: {
        "state_dict": {k: v.double() for k, v in w.items()},
        "state_dict_ema": {},
    },
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers(wrapper, tmp_path):
    reference = build_torchvision_classifier()
    path = save_checkpoint(WRAPPERS[wrapper](reference.state_dict()), tmp_path / "w.pth")
    assert_close(
        build_classifier(pretrained=path)(generate_batch(160)), reference(generate_batch(160))
    )


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda w: {"teacher": w, "student": w}, "several models, under 'teacher', 'student'"),
        (lambda w: add_prefix("q.", w) | add_prefix("k.", w), "several models, under 'k.', 'q.'"),
        (lambda w: {"conv1.weight": torch.ones(1)}, "no Swin Transformer.*'conv1.weight'"),
        (lambda w: {"epoch": 3}, "no model weights"),
    ],
)
def test_files_without_exactly_one_swin(wrap, message, tmp_path):
    path = save_checkpoint(wrap(build_backbone().state_dict()), tmp_path / "w.pth")
    with pytest.raises(CheckpointError, match=message):
        build_backbone(pretrained=path)
