"""timm, and a library built on it, create and run the models."""

import pickle
import subprocess
import sys

import pytest
import timm
import torch
from torch.testing import assert_close

from swin_det import SwinBackbone, timm_models
from swin_det.errors import ConfigError
from swin_det.model_zoo import ARCHITECTURES
from tests.models.helpers import NARROW, make_images
from tests.reference import randomize_parameters


def test_every_architecture_is_listed_with_weights():
    expected = sorted(timm_models.PREFIX + name for name in ARCHITECTURES)
    assert sorted(timm.list_models("swin_det_*", pretrained=True)) == expected


@pytest.mark.parametrize(
    ("out_indices", "reductions"),
    [(None, [4, 8, 16, 32]), ((0, 2), [4, 16]), ((-2, -1), [16, 32]), (3, [8, 16, 32])],
)
def test_feature_info_describes_the_outputs(out_indices, reductions):
    model = timm.create_model(
        "swin_det_swinv2_t", features_only=True, out_indices=out_indices, in_chans=1, **NARROW
    )
    info, features = model.feature_info, model(make_images(1, 1, 64, 96))
    assert info.reduction() == reductions
    sizes = zip(info.channels(), reductions, strict=True)
    assert [x.shape[1:] for x in features] == [(c, 64 // n, 96 // n) for c, n in sizes]
    assert all(model.get_submodule(name) for name in info.module_name())


def test_features_equal_the_backbones_with_weights_from_a_file(tmp_path):
    backbone, images = (
        randomize_parameters(SwinBackbone(**NARROW)).eval(),
        make_images(1, 3, 45, 70),
    )
    torch.save(backbone.state_dict(), tmp_path / "weights.pth")
    overlay = dict(file=str(tmp_path / "weights.pth"))
    model = timm.create_model(
        "swin_det_swin_t", True, pretrained_cfg_overlay=overlay, features_only=True, **NARROW
    )
    model.set_grad_checkpointing()
    assert all(stage.with_cp for stage in model.stages)
    assert_close(pickle.loads(pickle.dumps(model)).eval()(images), list(backbone(images)))


def test_the_classifier_matches_timms_own_swin(tmp_path):
    shape = dict(depths=NARROW["depths"], num_heads=NARROW["num_heads"], num_classes=5)
    peer = timm.create_model("swin_tiny_patch4_window7_224", embed_dim=8, **shape)
    torch.save(randomize_parameters(peer).eval().state_dict(), tmp_path / "weights.pth")
    overlay = dict(file=str(tmp_path / "weights.pth"))
    model = timm.create_model(
        "swin_det_swin_t", True, pretrained_cfg_overlay=overlay, embed_dims=8, **shape
    ).eval()
    images = make_images(1, 3, 224, 224)
    assert timm.data.resolve_model_data_config(model) == timm.data.resolve_model_data_config(peer)
    for num_classes in (None, 0):
        if num_classes is not None:
            model.reset_classifier(num_classes)
            peer.reset_classifier(num_classes)
        assert_close(model(images), peer(images), atol=1e-4, rtol=0)
    assert_close(model.forward_features(images), peer.forward_features(images), atol=1e-4, rtol=0)
    headless = timm.create_model("swin_det_swin_t", num_classes=0, **NARROW)
    assert headless(images).shape == (1, headless.num_features) == (1, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(out_indices=(0, 4)), "stages from 0 to 3"),
        (dict(out_indices=(-5,)), "stages from 0 to 3"),
        (dict(output_stride=16), "output_stride"),
        (dict(pretrained=True, cache_dir="cache"), "HF_HOME"),
    ],
)
def test_unsupported_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        timm.create_model("swin_det_swin_t", features_only=True, **arguments)


@pytest.mark.parametrize("decoder", ["Unet", "FPN"])
def test_segmentation_models_pytorch_trains(decoder):
    smp = pytest.importorskip("segmentation_models_pytorch")
    model = getattr(smp, decoder)("tu-swin_det_swin_t", encoder_weights=None, classes=2, **NARROW)
    logits = model(make_images(2, 3, 64, 96))
    logits.square().mean().backward()
    assert logits.shape == (2, 2, 64, 96)
    assert all(parameter.grad.isfinite().all() for parameter in model.encoder.parameters())
    assert smp.encoders.get_preprocessing_params("tu-swin_det_swin_t")["mean"][0] == 0.485


def test_neither_integration_imports_openmmlab():
    program = """
import sys
import swin_det.timm_models, swin_det.torchvision_backbone
assert not {"mmcv", "mmdet", "mmengine"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("coarse", [False, True])
def test_layer_groups_have_the_sizes_of_timms_swin(coarse):
    def count_groups(name):
        with torch.device("meta"):
            model = timm.create_model(name)
        groups = timm.models.group_parameters(
            model, model.group_matcher(coarse), return_values=True
        )
        return {index: sum(p.numel() for p in group) for index, group in groups.items()}

    assert count_groups("swin_det_swin_t") == count_groups("swin_tiny_patch4_window7_224")
