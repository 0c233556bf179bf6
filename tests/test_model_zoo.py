from dataclasses import replace
from importlib.metadata import distribution

import pytest
import yaml

from swin_det.cli import main
from swin_det.errors import ConfigError
from swin_det.model_zoo import ARCHITECTURES, DETECTORS, IMAGENET_WEIGHTS, get_imagenet_weights


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_repository_is_timms_for_that_shape_and_window(name, monkeypatch):
    import timm
    from timm.models import swin_transformer, swin_transformer_v2

    # The registered functions then return the arguments that they would build the model with.
    monkeypatch.setattr(swin_transformer, "_create_swin_transformer", lambda _, **kw: kw)
    monkeypatch.setattr(swin_transformer_v2, "_create_swin_transformer_v2", lambda _, **kw: kw)
    entry = ARCHITECTURES[name]
    for window, repository in IMAGENET_WEIGHTS[name].items():
        model_name = repository.removeprefix("timm/")
        assert timm.get_pretrained_cfg(model_name).hf_hub_id == repository
        assert model_name.startswith("swinv2_") == (entry.version == 2)
        timm_arguments = timm.model_entrypoint(model_name)()
        assert [
            timm_arguments[key] for key in ("embed_dim", "depths", "num_heads", "window_size")
        ] == [
            entry.embed_dims,
            entry.depths,
            entry.num_heads,
            window,
        ]
        assert get_imagenet_weights(replace(entry, window_size=window)) == repository


def test_weights_match_hyperparameters_and_nearest_window():
    large = dict(embed_dims=192, depths=(2, 2, 18, 2, 1), num_heads=(6, 12, 24, 48, 96))
    overridden = replace(ARCHITECTURES["swin_t"], window_size=11, **large)
    assert get_imagenet_weights(overridden) == IMAGENET_WEIGHTS["swin_l"][12]
    with pytest.raises(ConfigError, match=r"no public ImageNet weights.*embed_dims=8"):
        get_imagenet_weights(replace(overridden, embed_dims=8))


def test_detectors_match_mmdets_metafile(monkeypatch):
    monkeypatch.delenv("SWIN_DET_MIRROR", raising=False)
    metafile = distribution("mmdet").locate_file("mmdet/.mim/configs/swin/metafile.yml")
    expected = {model["Weights"]: model for model in yaml.safe_load(metafile.read_text())["Models"]}
    assert {detector.url for detector in DETECTORS.values()} == expected.keys()
    for detector in DETECTORS.values():
        model = expected[detector.url]
        assert [result["Metrics"] for result in model["Results"]] == [
            {"box AP": detector.box_ap},
            {"mask AP": detector.mask_ap},
        ]
        assert detector.arch.replace("_", "-") in model["Name"]
        suffix = "_3x" if model["Metadata"]["Epochs"] == 36 else ""
        assert detector.config == f"mask_rcnn_{detector.arch}{suffix}.py"


def test_models_command_lists_each_detector(capsys):
    assert main(["models"]) == main(["models", "--urls"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "coco, coco-swin-t-3x mask_rcnn_swin_t_3x.py 46.0 41.6 MMDetection Apache-2.0" in output
    assert all(f"{name} {detector.url}" in output for name, detector in DETECTORS.items())
