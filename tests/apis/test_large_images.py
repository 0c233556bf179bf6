"""Growing limits, tiled prediction, and choosing the tile size."""

import copy
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from swin_det import Detector
from swin_det.apis.tile_selection import TileSelector
from swin_det.errors import ConfigError
from swin_det.openmmlab.models.capture_checks import ModelState
from swin_det.structures.instances import Instances
from tests.apis.helpers import assert_equal_detections, generate_image, save_run
from tests.checkpoint.narrow_detectors import build_narrow_config

OBJECT_SIDE, INPUT_SIDE = 20, 128


@pytest.fixture(scope="module")
def crowded_run(tmp_path_factory):
    """A RetinaNet that finds a separate object at each of the 16×12 + 8×6 + ... locations."""
    config = build_narrow_config("retinanet_swin_t.py")
    config.model.test_cfg.update(nms_pre=30, max_per_img=20)
    path = save_run(tmp_path_factory.mktemp("crowded"), config) / "epoch_1.pth"
    checkpoint = torch.load(path)
    weights = checkpoint["state_dict"]
    for layer in ("retina_cls", "retina_reg"):
        weights[f"bbox_head.{layer}.weight"].zero_()
    weights["bbox_head.retina_cls.bias"].fill_(-9)[0] = 3
    weights["bbox_head.retina_reg.bias"].view(-1, 4)[:] = torch.tensor([0, 0, -3, -3])
    torch.save(checkpoint, path)
    return path


def test_limits_grow_until_nothing_is_cut_off(crowded_run):
    detector = Detector(crowded_run)
    state, config = ModelState(detector.model), copy.deepcopy(detector.model.bbox_head.test_cfg)
    detections = detector(generate_image())
    unlimited = Detector(crowded_run, max_detections=5000)(generate_image())
    assert len(detections) == len(unlimited) > 250 and not detections.is_saturated
    assert detector.model.bbox_head.test_cfg == config and not state.has_changed()


def test_max_detections_is_a_fixed_limit(crowded_run):
    for tile_size in (0, 64):
        detector = Detector(crowded_run, max_detections=70, tile_size=tile_size)
        assert len(detector(generate_image())) == 70


def test_saturation_of_the_highest_limits_is_reported(crowded_run, monkeypatch):
    monkeypatch.setattr("swin_det.openmmlab.limits.MAX_LIMIT", 100)
    assert Detector(crowded_run)(generate_image()).is_saturated


def test_tiled_detections_are_those_of_the_crops(work_dir, detector):
    image = generate_image(90, 400)
    tiled = Detector(work_dir, tile_size=120, batch_size=3)(image)
    assert tiled.tile_size == 120 and tiled.mask(0).shape == (90, 400)
    crop = detector(image[:, 280:])
    crop = crop[crop.boxes[:, 0] > 52]  # No other tile reaches these.
    tiled = tiled[tiled.boxes[:, 0] > 332]
    assert len(crop) > 0
    np.testing.assert_allclose(tiled.boxes - (280, 0, 280, 0), crop.boxes, atol=0.01)
    assert (tiled.mask(0)[:, 280:] != crop.mask(0)).sum() <= 2


def test_tiles_skip_only_the_masks_that_merging_discards(work_dir, monkeypatch):
    detector, image, counts = Detector(work_dir, tile_size=120), generate_image(200, 300), []
    detector.model.roi_head.mask_head.register_forward_hook(lambda _, x, y: counts.append(len(y)))
    actual, actual_count = detector(image), sum(counts)
    monkeypatch.setattr("swin_det.openmmlab.predictor.MASK_REGION_KEY", "unread")
    expected = detector(image)
    assert actual_count < sum(counts) - actual_count
    assert_equal_detections(actual, expected)


def test_image_within_one_tile_is_predicted_whole(work_dir, detector):
    detections = Detector(work_dir, tile_size=120)(generate_image())
    assert_equal_detections(detections, detector(generate_image()))


def test_results_do_not_depend_on_the_batch(work_dir, detector):
    images = [generate_image(90 if seed != 3 else 50, seed=seed) for seed in range(6)]
    for batched, image in zip(Detector(work_dir, batch_size=4)(images), images, strict=True):
        np.testing.assert_allclose(batched.boxes, detector(image).boxes, atol=0.01)


@pytest.mark.parametrize(
    "options", [dict(tile_size=5), dict(tile_size="64"), dict(max_detections=0), dict(batch_size=0)]
)
def test_invalid_counts(work_dir, options):
    with pytest.raises(ConfigError, match="must be an integer from"):
        Detector(work_dir, **options)


class SquareFinder:
    """A `Predictor` for white squares, whose scores peak at `OBJECT_SIDE` input pixels."""

    confident_score, pipeline = 0.5, SimpleNamespace(get_square_side=lambda: INPUT_SIDE)

    def __init__(self):
        self.region_count = 0

    def find_squares(self, image):
        stats = cv2.connectedComponentsWithStats(image[..., 0].copy())[2][1:, :4].astype(float)
        sides = stats[:, 2:].max(axis=1) * INPUT_SIDE / max(image.shape)
        scores = 0.98 * np.exp(-2 * np.log(sides / OBJECT_SIDE) ** 2)
        boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:]])
        return Instances(boxes, np.zeros(len(boxes), int), scores)[scores > 0.05]

    def predict_regions(self, image, regions, mask_regions):
        self.region_count += len(regions)
        return [(self.find_squares(image[y1:y2, x1:x2]), False) for x1, y1, x2, y2 in regions]


def select_tile_size(side, period, training_scale):
    line = np.arange(2048) % period < side
    image, finder = np.outer(line, line).astype(np.uint8)[..., None], SquareFinder()
    selector = TileSelector(finder, training_scale)
    return selector.select_tile_size(image, finder.find_squares(image)), finder.region_count


@pytest.mark.parametrize("training_scale", [0.5, None])
def test_tile_size_follows_the_evidence(training_scale):
    assert select_tile_size(40, 90, training_scale)[0] == 256  # a wider scene
    assert select_tile_size(20, 45, training_scale)[0] == 128  # and one at a lower resolution
    assert select_tile_size(320, 720, training_scale) == (0, 0)  # a sharper picture


def test_scene_without_evidence_is_tiled_only_at_a_known_scale():
    assert [select_tile_size(0, 9, scale)[0] for scale in (0.5, None)] == [256, 0]


def test_image_near_the_training_size_is_not_probed():
    assert TileSelector(SquareFinder(), 0.5).list_candidates((500, 400)) == []
