"""A model of 16-bit or multi-band images gets the same input in training, testing and export."""

import json

import cv2
import numpy as np
import pytest
import tifffile
import torch
from mmdet.apis import init_detector
from PIL import Image

import swin_det
from swin_det.apis.export import export_detector
from swin_det.apis.export_preprocess import PreprocessGraph
from swin_det.apis.predict import predict
from swin_det.checkpoint import read_checkpoint
from swin_det.data import DatasetOptions, PixelFormat
from swin_det.errors import CheckpointError, ConfigError, DatasetError
from swin_det.openmmlab.config.options import EvalOptions, HardwareInfo, TrainOptions
from swin_det.openmmlab.config.provenance import LoadedConfig
from swin_det.openmmlab.config.stored import load_stored_config
from swin_det.openmmlab.datasets import SwinCocoDataset, SwinDataPreprocessor
from swin_det.openmmlab.inference import InferencePipeline
from swin_det.openmmlab.restore import use_mmdet_scope
from swin_det.openmmlab.training.plan import plan_testing, plan_training
from tests.openmmlab.training.helpers import NARROW_CONFIG, write_dataset

CONFIG_OVERRIDES = """
model["backbone"].update(depths=(1, 1, 1, 1))
pixel_format = dict()
"""


def write_project(root, band_count):
    """Write a config, and a dataset of 12-bit TIFF content with that many bands."""
    for path in write_dataset(root / "data", train=4, val=2).glob("images/*"):
        bands = np.tile(np.array(Image.open(path), np.uint16) * 16, 2)[..., :band_count]
        tifffile.imwrite(
            path, bands.transpose(2, 0, 1), photometric="minisblack", metadata=dict(axes="CYX")
        )
    (root / "config.py").write_text(NARROW_CONFIG + CONFIG_OVERRIDES)
    return root


def plan(root, **cfg_options):
    options = TrainOptions(DatasetOptions(root / "data"), root / "plan", cfg_options=cfg_options)
    return plan_training(LoadedConfig.load(root / "config.py"), options, HardwareInfo()).config


@pytest.fixture(scope="module", params=[3, 5])
def run(request, tmp_path_factory):
    """A project with a trained work dir, and its band count."""
    root = write_project(tmp_path_factory.mktemp("pixels"), request.param)
    swin_det.train(
        root / "config.py", root / "data", work_dir=root / "work", epochs=1, image_size=64
    )
    return root, request.param


def test_test_loader_and_detector_give_the_same_input(run):
    root, band_count = run
    options = EvalOptions(DatasetOptions(root / "data"))
    source = LoadedConfig.load(root / "config.py")
    config = plan_testing(source, root / "work", options, HardwareInfo()).config
    assert config["model"]["backbone"]["in_channels"] == band_count
    with use_mmdet_scope():
        dataset_options = dict(config["test_dataloader"]["dataset"])
        del dataset_options["type"]
        expected = SwinCocoDataset(**dataset_options)[0]
    for detector_config in (None, root / "config.py"):
        detector = swin_det.Detector(root / "work", detector_config, device="cpu")
        batch = detector.preprocess(expected["data_samples"].img_path).batch
        assert torch.equal(batch["inputs"][0], expected["inputs"])
        normalized = detector.model.data_preprocessor(batch)["inputs"]
        assert normalized.shape[1] == band_count and 0.2 < normalized.std() < 3


def test_detector_takes_arrays_and_refuses_other_pixels(run):
    root, band_count = run
    detector = swin_det.Detector(root / "work", device="cpu", score_threshold=0)
    path = root / "data/images/val_0.png"
    pixels, expected = tifffile.imread(path).transpose(1, 2, 0), detector(path)
    assert len(expected) and np.array_equal(detector(pixels).boxes, expected.boxes)
    assert np.array(expected.draw(score_threshold=1)).max() == 255
    for other, message in (
        (pixels[..., :2], f"has 2 16-bit or wider bands, and the model takes {band_count}"),
        ((pixels >> 4).astype(np.uint8), "8-bit bands"),
        (pixels + np.uint16(50_000), "far outside the model's range"),
    ):
        with pytest.raises(DatasetError, match=message):
            detector(other)


def test_predict_reads_every_page(run, tmp_path):
    root = run[0]
    detector = swin_det.Detector(root / "work", device="cpu", score_threshold=0)
    planes = tifffile.imread(root / "data/images/val_0.png")
    stack = np.stack([planes, planes[:, ::-1]])
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata=dict(axes="ZCYX"))
    summary = predict(detector, tmp_path / "a.tif", tmp_path / "out")
    entries = json.loads(summary.results_path.read_text())
    for page, pixels in enumerate(stack, 1):
        scores = [entry["score"] for entry in entries if entry["page"] == page]
        assert scores == detector(pixels.transpose(1, 2, 0)).scores.tolist() != []
        assert (tmp_path / f"out/drawn/a.tif.page{page}.png").exists()
    with pytest.raises(DatasetError, match="2 pages"):
        detector(tmp_path / "a.tif")


def test_mmdet_inference_functions_refuse_the_model(run):
    with pytest.raises(CheckpointError, match=r"swin_det\.Detector"):
        init_detector(run[0] / "config.py", str(run[0] / "work/epoch_1.pth"), device="cpu")


def test_resuming_keeps_the_recorded_range(run):
    root = run[0]
    recorded = read_checkpoint(root / "work/epoch_1.pth")["meta"]["config"]
    tifffile.imwrite(
        path := root / "data/images/train_1.png",
        tifffile.imread(path) * 2,
        photometric="minisblack",
        metadata=dict(axes="CYX"),
    )
    options = TrainOptions(work_dir=root / "work", resume=True)
    resumed = plan_training(LoadedConfig.load(root / "config.py"), options, HardwareInfo()).config
    assert resumed["pixel_format"] == recorded["pixel_format"] != plan(root)["pixel_format"]
    assert resumed["model"]["data_preprocessor"] == recorded["model"]["data_preprocessor"]


@pytest.mark.slow
def test_export_matches_the_detector(run, tmp_path):
    detector = swin_det.Detector(run[0] / "work", device="cpu")
    report = export_detector(detector, tmp_path / "a.onnx", [run[0] / "data/images/val_0.png"])
    assert "in 3 images match" in report


@pytest.mark.parametrize("band_count", [1, 3, 5])
def test_export_preprocessing_matches_the_loader(band_count):
    pixels = np.random.default_rng(0).uniform(-9000, 9000, (37, 50, band_count)).astype(np.float32)
    pixels[0, :6, 0] = np.nan, np.inf, -np.inf, -9999, -3.4e38, 3.4e38
    pixel_format = PixelFormat("float", tuple((-5.0 * i, 1000.0) for i in range(band_count)))
    count = pixel_format.channel_count
    preprocessor = SwinDataPreprocessor([9.0] * count, [2.0] * count, bgr_to_rgb=count == 3)
    batch = PreprocessGraph((64, 48), False, preprocessor, pixel_format)(torch.tensor(pixels))[0]
    expected = (cv2.resize(pixel_format.convert(pixels), (64, 48)) - 9) / 2
    np.testing.assert_allclose(batch[0].permute(1, 2, 0), expected, atol=0.01)


def test_explicit_values_are_kept_or_refused(tmp_path):
    root = write_project(tmp_path, 5)
    pixel_format = dict(sample_type="int", value_range=[(0, 4095)] * 5)
    config = plan(root, pixel_format=pixel_format, **{"model.data_preprocessor.std": [50.0] * 5})
    assert config["pixel_format"] == pixel_format
    assert config["model"]["data_preprocessor"]["std"] == [50.0] * 5
    assert config["val_dataloader"]["dataset"]["pixel_format"]["value_range"][4] == (0, 4095)
    with pytest.raises(ConfigError, match="needs 5 input channels"):
        plan(root, **{"model.backbone.in_channels": 3})
    with pytest.raises(ConfigError, match="pixel_format is for 3 8-bit bands"):
        plan(root, pixel_format=PixelFormat().to_config())


@pytest.mark.parametrize("is_recorded", [False, True])
def test_12_bit_image_is_refused_unless_the_checkpoint_records_no_format(is_recorded, tmp_path):
    write_dataset(tmp_path / "data")
    (tmp_path / "config.py").write_text(NARROW_CONFIG + CONFIG_OVERRIDES)
    config = plan(tmp_path)
    if not is_recorded:
        del config["pixel_format"]
    pipeline = InferencePipeline(load_stored_config({"meta": {"config": config}}))
    pixels = np.full((128, 128, 1), 4095, np.uint16)
    if is_recorded:
        with pytest.raises(DatasetError, match="do not span the 16-bit range"):
            pipeline(pixels)
    else:
        assert pipeline(pixels)["inputs"][0].unique().tolist() == [4095 >> 8]
