"""Detections made on upright pixels are scored in the pixels that were annotated."""

import json

import numpy as np
import pycocotools.mask
import pytest
from PIL import ExifTags, Image, ImageOps

from swin_det.data import read_annotations
from swin_det.evaluation.results import read_results
from tests.data.helpers import (
    HEIGHT,
    WIDTH,
    build_coco,
    encode_polygons,
    evaluate_entries,
    run_command,
    write_json,
)


def build_upright_entry(mask, orientation, **fields):
    """Return a perfect detection of `mask`, after Pillow has applied `orientation`."""
    image = Image.fromarray(mask.astype(np.uint8))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(image)
    rle = pycocotools.mask.encode(np.asfortranarray(upright))
    return dict(
        bbox=pycocotools.mask.toBbox(rle).tolist(),
        segmentation=dict(rle, counts=rle["counts"].decode()),
        score=1,
        image_width=upright.width,
        image_height=upright.height,
        exif_orientation=orientation,
        **fields,
    )


def build_entries(content, orientations):
    return [
        build_upright_entry(
            pycocotools.mask.decode(encode_polygons(item["segmentation"])),
            orientations[item["image_id"] - 1],
            image_id=item["image_id"],
            category_id=item["category_id"],
        )
        for item in content["annotations"]
    ]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_ignored_orientation_is_undone_exactly(orientation, tmp_path):
    masks = list(np.random.default_rng(0).random((3, HEIGHT, WIDTH)) < [[[0.7]], [[0]], [[1]]])
    masks.append(np.pad(masks[0][:9, :20], ((5, HEIGHT - 14), (30, WIDTH - 50))))
    results = [build_upright_entry(mask, orientation, image_id=1, category_id=1) for mask in masks]
    results.append(build_upright_entry(masks[0], 6, image_id=2, category_id=1))
    annotations = read_annotations(write_json(tmp_path / "ground_truth.json", build_coco()))
    predictions = read_results(
        write_json(tmp_path / "results.json", results), annotations
    ).predictions
    expected = [build_upright_entry(mask, 1) for mask in [*masks, masks[0]]]
    assert predictions.masks == [entry["segmentation"] for entry in expected]
    assert predictions.boxes[[0, 2, 3, 4]].tolist() == [expected[n]["bbox"] for n in (0, 2, 3, 4)]


def test_box_metrics_are_orientation_invariant(tmp_path):
    ground_truth = write_json(tmp_path / "ground_truth.json", build_coco())
    upright, rotated = (
        [dict(entry, segmentation=None) for entry in build_entries(build_coco(), orientations)]
        for orientations in ([1] * 5, [6, 8, 3, 1, 5])
    )
    metrics = evaluate_entries(ground_truth, rotated, tmp_path)
    assert (
        metrics == evaluate_entries(ground_truth, upright, tmp_path)
        and metrics["coco/bbox_mAP_50"] == 1
    )


@pytest.mark.parametrize(("orientation", "is_ambiguous"), [(6, False), (3, True)])
def test_applied_orientation_is_kept(orientation, is_ambiguous, tmp_path):
    results = [
        dict(entry, exif_orientation=orientation if entry["image_id"] == 1 else 3)
        for entry in build_entries(build_coco(), [1] * 5)
    ]
    files = write_json(tmp_path / "a.json", build_coco()), write_json(tmp_path / "b.json", results)
    _, out, err = run_command("evaluate", *files, "--json")
    assert json.loads(out)["coco/segm_mAP"] == 1 and ("evaluated upright" in err) == is_ambiguous


@pytest.mark.parametrize(("width", "height"), [(32, 24), (48, 64), (64, 40)])
def test_resized_copies_are_refused(width, height, tmp_path):
    frame = dict(image_width=width, image_height=height, segmentation=None)
    results = [entry | frame for entry in build_entries(build_coco(), [1] * 5)]
    files = write_json(tmp_path / "a.json", build_coco()), write_json(tmp_path / "b.json", results)
    status, out, err = run_command("evaluate", *files)
    assert (status, out) == (1, "") and f"'train1.png' at {width}×{height}, not 64×48" in err
