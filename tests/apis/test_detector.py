"""Detector against stock mmdet, and its inputs, options and results."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from pycocotools import mask as coco_masks

from swin_det import Detector
from swin_det.errors import CheckpointError, ConfigError, DatasetError
from tests.apis.helpers import CATEGORY_IDS, assert_equal_detections, generate_image, save_run
from tests.checkpoint.narrow_detectors import (
    NAMES,
    build_detector,
    build_narrow_config,
    load_stock_config,
    save_as_stock_runner,
)
from tests.openmmlab.detectors import run_python


def test_matches_stock_mmdet(detector):
    from mmdet.apis import inference_detector
    from mmengine import DefaultScope

    stock = build_detector(config := build_narrow_config(load_stock_config()))
    stock.load_state_dict(detector.model.state_dict())
    stock.cfg, image = config, generate_image(150, 233)
    with DefaultScope.overwrite_default_scope("mmdet"):
        expected = inference_detector(stock, image[..., ::-1].copy()).pred_instances.numpy()
    detections = detector(image)
    assert detections.names == [NAMES[label] for label in expected.labels]
    assert len(set(detections.names)) > 1 and expected.masks.any()
    np.testing.assert_allclose(detections.boxes, expected.bboxes, atol=0.01)
    np.testing.assert_allclose(detections.scores, expected.scores, atol=1e-4)
    assert sum((detections.mask(i) != mask).sum() for i, mask in enumerate(expected.masks)) <= 5


def test_result_is_independent_of_input_type_and_other_images(detector, tmp_path):
    image = generate_image()
    Image.fromarray(image).save(plain := tmp_path / "plain.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(image)).save(rotated := tmp_path / "rotated.png", exif=exif)
    strided = np.asfortranarray(image[..., ::-1])[..., ::-1]
    equivalent_inputs = [plain, str(rotated), Image.fromarray(image).convert("RGBA"), strided]
    for detections in detector(iter([generate_image(200, 40), *equivalent_inputs]))[1:]:
        assert_equal_detections(detections, detector(image))
    assert detector([]) == []


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((9, 9), np.uint8), "must be \\(H, W, 3\\)"),
        (np.zeros((2, 9, 9, 3), np.uint8), "as a list"),
        (np.zeros((9, 9, 3), np.float32), "uint8"),
        (np.zeros((1, 999, 3), np.uint8), "too thin"),
        (torch.zeros(3, 9, 9), "got Tensor"),
        (None, "got NoneType"),
        (io.BytesIO(b"a\nb"), "got an open file. Open it with PIL"),
        ("absent.jpg", "absent.jpg"),
    ],
)
def test_invalid_images(detector, image, message):
    with pytest.raises(DatasetError, match=message):
        detector(image)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(precision="bfloat"), "Did you mean 'bfloat16'"),
        (dict(device="gpu"), "Cannot use the device"),
        (dict(score_threshold=50), "from 0 to 1"),
        (dict(score_threshold="0.5"), "a number from 0 to 1, not '0.5'"),
        (dict(image_size=0), "image size"),
        (dict(image_size=(640, 480)), "one positive integer"),
        (dict(device=0.5), "Cannot use the device"),
    ],
)
def test_invalid_options(work_dir, options, message):
    with pytest.raises(ConfigError, match=message):
        Detector(work_dir, **options)


def test_score_threshold_keeps_highest_scores(detector):
    unfiltered = detector(generate_image())
    detector.score_threshold = float(unfiltered.scores[3:5].mean())
    np.testing.assert_array_equal(detector(generate_image()).boxes, unfiltered.boxes[:4])
    detector.score_threshold = 1
    empty = detector(generate_image())
    assert (empty.boxes.shape, empty.masks, empty.to_coco()) == ((0, 4), [], [])
    np.testing.assert_array_equal(empty.draw(), generate_image())
    detector.score_threshold = None
    assert_equal_detections(detector(generate_image()), unfiltered)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_lower_precision_finds_the_same_objects(detector, work_dir, precision):
    exact, detections = (
        detector(generate_image()),
        Detector(work_dir, precision=precision)(generate_image()),
    )
    assert detections.boxes.dtype == detections.scores.dtype == np.float32
    distances = np.abs(exact.boxes[:, None] - detections.boxes).max(axis=2).min(axis=1)
    assert 0 < np.median(distances) < 1


def test_results_as_coco_entries_and_a_drawing(detector, tmp_path):
    Image.fromarray(generate_image()).save(tmp_path / "a.png")
    detections = detector(tmp_path / "a.png")
    entries = json.loads(json.dumps(detections.to_coco(np.int64(5), frame=torch.tensor(2))))
    assert len(entries) == len(detections) > 0
    for index, entry in enumerate(entries):
        (left, top, right, bottom), label = detections.boxes[index], detections.labels[index]
        assert entry.pop("bbox") == pytest.approx([left, top, right - left, bottom - top])
        np.testing.assert_array_equal(
            coco_masks.decode(entry.pop("segmentation")), detections.mask(index)
        )
        assert entry == dict(
            image_id=5,
            frame=2,
            file_name=(tmp_path / "a.png").as_posix(),
            image_width=120,
            image_height=90,
            exif_orientation=1,
            category_id=CATEGORY_IDS[label],
            category_name=NAMES[label],
            score=detections.scores[index],
        )
    for options in (dict(score_threshold=50), dict(max_side=0), dict(max_side=(9, 9))):
        with pytest.raises(ConfigError, match="must be"):
            detections.draw(**options)
    assert detections.draw().size == (120, 90)
    assert (np.asarray(detections.draw()) != generate_image()).any()


@pytest.mark.parametrize(
    ("name", "has_masks"),
    [
        ("faster_rcnn_swin_t.py", False),
        ("retinanet_swin_t.py", False),
        ("cascade_mask_rcnn_swinv2_t_3x.py", True),
    ],
)
def test_other_detectors(name, has_masks, tmp_path):
    detector = Detector(save_run(tmp_path, name), score_threshold=0.01)
    detections = detector(generate_image())
    assert len(detections) > 0 and (detections.masks is not None) == has_masks
    detector.score_threshold = 1
    assert len(detector(generate_image())) == 0


def test_explicit_config_takes_checkpoint_settings(detector, work_dir):
    other = build_narrow_config("mask_rcnn_swin_t.py", classes=80, side=640)
    other.model.data_preprocessor.mean = [0, 0, 0]
    assert_equal_detections(Detector(work_dir, other)(generate_image()), detector(generate_image()))


def test_image_size_overrides_the_checkpoints(work_dir):
    (resize,) = Detector(work_dir, image_size=64).pipeline.transforms
    assert resize({"img": generate_image()})["img_shape"] == (48, 64)


def test_external_checkpoint_requires_config(tmp_path):
    path = save_as_stock_runner(
        build_detector(build_narrow_config(load_stock_config(), classes=80)), tmp_path, classes=None
    )
    with pytest.raises(CheckpointError, match="config=FILE"):
        Detector(path)
    actual = Detector(
        path, build_narrow_config("mask_rcnn_swin_t.py", classes=80), score_threshold=0
    )
    reference = Detector(
        path, build_narrow_config(load_stock_config(), classes=80), score_threshold=0
    )
    np.testing.assert_allclose(
        actual(generate_image()).boxes, reference(generate_image()).boxes, atol=0.01
    )
    ids = dict(zip(actual.classes, actual.category_ids, strict=True))
    assert (ids["person"], ids["stop sign"], ids["toothbrush"]) == (1, 13, 90)


def test_head_with_more_outputs_than_the_dataset_had_classes(tmp_path):
    config = build_narrow_config(load_stock_config(), classes=5)
    detector = Detector(save_as_stock_runner(build_detector(config), tmp_path), config)
    assert detector.classes == (*NAMES, "3", "4")


def test_stock_config_makes_no_image_sized_masks(work_dir, monkeypatch):
    from mmdet.models.roi_heads.mask_heads import fcn_mask_head

    monkeypatch.setattr(fcn_mask_head, "_do_paste_mask", lambda *_, **__: pytest.fail("Pasted."))
    detections = Detector(work_dir, build_narrow_config(load_stock_config()))(generate_image())
    assert any(detections.mask(index).any() for index in range(len(detections)))


def test_draw_uses_the_original_pixels(detector, tmp_path):
    buffer, image = generate_image(), Image.fromarray(generate_image())
    image.save(path := tmp_path / "frame.png")
    *kept, file_result = detector([buffer, image, path])
    expected = file_result.draw()
    buffer[:] = 0
    image.paste(0, (0, 0, 50, 50))
    image.save(path)
    assert [detections.draw() for detections in kept] == [expected] * 2
    with pytest.raises(DatasetError, match="has changed since"):
        file_result.draw()


def test_pil_image_whose_file_is_closed(detector, tmp_path):
    Image.fromarray(generate_image()).save(path := tmp_path / "a.png")
    with Image.open(path) as unread, Image.open(path) as read:
        read.load()
    assert len(detector(read)) > 0
    with pytest.raises(DatasetError, match="closed before its pixels were read"):
        detector(unread)


@pytest.mark.parametrize("num_threads", [1, 4])
def test_list_results_keep_their_order(num_threads, detector):
    detector.num_threads = num_threads
    images = [generate_image(40 + 10 * seed, seed=seed) for seed in range(6)]
    for detections, image in zip(detector(images), images, strict=True):
        assert_equal_detections(detections, detector(image))


def test_iterator_may_reuse_its_buffer_or_file(detector, tmp_path):
    def generate_frames():
        buffer = np.empty_like(generate_image())
        for seed in range(3):
            buffer[:] = generate_image(seed=seed)
            Image.fromarray(buffer).save(tmp_path / "frame.png")
            yield from (buffer, tmp_path / "frame.png")

    for index, detections in enumerate(detector(generate_frames())):
        assert_equal_detections(detections, detector(generate_image(seed=index // 2)))


def test_pipeline_with_channel_dependent_transform_gets_bgr(work_dir):
    config = build_narrow_config("mask_rcnn_swin_t.py")
    padding = dict(type="Pad", size=(128, 128), pad_val=dict(img=(1, 2, 3)))
    config.test_dataloader.dataset.pipeline.insert(2, padding)
    (inputs,) = Detector(work_dir, config).pipeline(np.full((9, 12, 3), (7, 8, 9), "u1"))["inputs"]
    assert (inputs[:, 0, 0].tolist(), inputs[:, -1, -1].tolist()) == ([9, 8, 7], [1, 2, 3])


def test_detectors_can_be_built_in_several_threads(detector, work_dir):
    from mmengine import DefaultScope

    scope = DefaultScope.get_current_instance()
    with ThreadPoolExecutor(4) as executor:
        detectors = list(executor.map(Detector, [work_dir] * 8))
    assert_equal_detections(detectors[-1](generate_image()), detector(generate_image()))
    assert getattr(DefaultScope.get_current_instance(), "scope_name", None) == getattr(
        scope, "scope_name", None
    )


def test_config_must_describe_the_checkpoints_model(detector, work_dir):
    config = build_narrow_config("mask_rcnn_swin_t.py")
    config.model.rpn_head.anchor_generator.scales = [4]
    with pytest.raises(CheckpointError, match=r"anchor_generator\.scales=\[8\].*has \[4\]"):
        Detector(work_dir, config)
    config = build_narrow_config("mask_rcnn_swin_t.py")
    del config.model.roi_head.bbox_head.bbox_coder.target_stds
    assert_equal_detections(
        Detector(work_dir, config)(generate_image()), detector(generate_image())
    )


def test_category_ids_are_never_invented(tmp_path):
    config = build_narrow_config(load_stock_config())
    path = save_as_stock_runner(build_detector(config), tmp_path)
    entries = Detector(path, config)(generate_image()).to_coco()
    assert entries and all("category_name" in e and "category_id" not in e for e in entries)
    categories = [dict(id=0, name="hazelnut"), dict(id=9, name="date")]
    (tmp_path / "val.json").write_text(json.dumps(dict(categories=categories)))
    config.test_dataloader.dataset.update(data_root=str(tmp_path), ann_file="val.json")
    assert Detector(path, config).category_ids == (9, None, 0)


def test_to_coco_keeps_the_directories_of_a_path(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "day1").mkdir()
    Image.fromarray(generate_image()).save("day1/x.png")
    assert {entry["file_name"] for entry in detector("day1/x.png").to_coco()} == {"day1/x.png"}


def test_inference_does_not_import_training(work_dir):
    code = (
        "import sys, numpy, swin_det\n"
        f"swin_det.Detector({str(work_dir)!r})(numpy.zeros((9, 9, 3), 'uint8'))\n"
        "print([name for name in sys.modules if name.startswith('swin_det') and '.train' in name])"
    )
    assert run_python("-c", code) == "[]\n"
