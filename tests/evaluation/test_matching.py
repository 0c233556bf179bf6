"""Splitting crowded images changes no metric, and LVIS annotations get LVIS's rules."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swin_det.data import read_annotations
from swin_det.evaluation import GroundTruth, evaluate, read_results
from swin_det.evaluation.coco_metrics import IOU_THRESHOLDS
from swin_det.evaluation.matching import MAX_PAIRS_PER_IMAGE, match_predictions
from tests.data.helpers import evaluate_entries, write_json


def load_case(directory, content, results):
    annotations = read_annotations(write_json(directory / "a.json", content))
    rows = np.arange(len(annotations.images))
    predictions = read_results(write_json(directory / "b.json", results), annotations).predictions
    return GroundTruth(annotations, annotations.categories.names, rows), predictions


def build_entry(x, y, width, height, **fields):
    polygon = [x, y, x + width, y + height / 4, x + width / 2, y + height]
    return dict(bbox=[x, y, width, height], segmentation=[polygon], **fields)


@given(
    seed=st.integers(0, 2**32),
    metric_type=st.sampled_from(["bbox", "segm", "proposal"]),
    max_dets=st.sampled_from([50, 1000]),
)
def test_split_images_give_identical_metrics(seed, metric_type, max_dets, tmp_path_factory):
    """The case has overlaps, crowds, instances without masks and many tied scores."""
    rng, annotations, results = np.random.default_rng(seed), [], []
    for _ in range(300):
        box = np.r_[rng.uniform(0, 400, 2), rng.uniform(4, 45, 2)]
        ids = dict(image_id=int(rng.choice([9, 4])), category_id=int(rng.choice([1, 2])))
        annotations.append(build_entry(*box.tolist(), iscrowd=int(rng.random() < 0.05), **ids))
        if rng.random() < 0.05:
            del annotations[-1]["segmentation"]
        for shift in rng.normal(0, 1, (rng.integers(3), 4)):
            results.append(build_entry(*(box + shift).tolist(), score=rng.integers(5) / 5, **ids))
    content = dict(
        images=[dict(id=image_id, width=450, height=450) for image_id in (9, 4)],
        categories=[dict(id=1, name="a"), dict(id=2, name="b")],
        annotations=annotations,
    )
    case = load_case(tmp_path_factory.mktemp("case"), content, results)
    arrays, image_counts = [], []
    for max_pairs in (0, MAX_PAIRS_PER_IMAGE):
        evaluator, rows = match_predictions(*case, metric_type, max_dets, IOU_THRESHOLDS, max_pairs)
        evaluator.accumulate()
        arrays.append([evaluator.eval[key] for key in ("precision", "recall")])
        image_counts.append(len(rows))
    np.testing.assert_equal(arrays[0], arrays[1])
    assert image_counts[0] > 4 and image_counts[1] == 2


def test_crowded_image_is_matched_in_bounded_parts(tmp_path):
    entries = [
        build_entry(10 * x, 10 * y, 11, 11, image_id=1, category_id=1, score=0.5)
        for x in range(50)
        for y in range(40)
    ]
    images, categories = [dict(id=1, width=510, height=410)], [dict(id=1, name="cell")]
    content = dict(images=images, categories=categories, annotations=entries)
    case = load_case(tmp_path, content, entries[:1500])
    evaluator, _ = match_predictions(*case, "segm", 4000, IOU_THRESHOLDS)
    image_ids = [item["image_id"] for item in evaluator.coco_gt.anns.values()]
    assert np.bincount(image_ids).max() < 200
    evaluation = evaluate(*case, ["segm"])
    assert evaluation.get_metrics()["segm_mAP"] == pytest.approx(76 / 101)
    counts = evaluation.errors.count_matches(0.3)[0]
    assert (counts.true_positives, counts.false_negatives, counts.false_positives) == (1500, 500, 0)


def write_lvis(path, second_image=None, first_image=None):
    fields = dict(width=100, height=100, neg_category_ids=[], not_exhaustive_category_ids=[])
    images = [fields | dict(id=1) | (first_image or {}), fields | dict(id=2) | (second_image or {})]
    annotations = [build_entry(10, 10, 40, 40, image_id=1, category_id=7)]
    categories = [dict(id=7, name="cat", frequency="f"), dict(id=8, name="dog", frequency="r")]
    return write_json(path, dict(images=images, annotations=annotations, categories=categories))


@pytest.mark.parametrize(
    ("image_id", "fields", "expected"),
    [
        (2, {}, 1.0),
        (2, dict(second_image=dict(neg_category_ids=[7])), 0.5),
        (1, {}, 0.5),
        (1, dict(first_image=dict(not_exhaustive_category_ids=[7])), 1.0),
    ],
)
def test_lvis_ignores_detections_that_were_not_verified(image_id, fields, expected, tmp_path):
    results = [
        dict(image_id=image_id, category_id=7, bbox=[60, 60, 30, 30], score=0.9),
        dict(image_id=1, category_id=7, bbox=[10, 10, 40, 40], score=0.8),
    ]
    metrics = evaluate_entries(write_lvis(tmp_path / "a.json", **fields), results, tmp_path)
    assert [metrics["coco/bbox_mAP"], metrics["coco/bbox_mAP_f"]] == pytest.approx([expected] * 2)
    assert (metrics["coco/bbox_mAP_r"], metrics["max_dets"]) == (-1, 300)


@pytest.mark.parametrize(("max_dets", "expected"), [(None, 0), ([400], 1)])
def test_lvis_limits_detections_per_image_across_classes(max_dets, expected, tmp_path):
    results = [build_entry(60, 60, 30, 30, image_id=1, category_id=8, score=0.9)] * 300
    results.append(build_entry(10, 10, 40, 40, image_id=1, category_id=7, score=0.8))
    content = json.loads(write_lvis(tmp_path / "lvis.json").read_text())
    evaluation = evaluate(
        *load_case(tmp_path, content, results), ["bbox", "segm"], max_dets=max_dets
    )
    metrics = evaluation.get_metrics()
    assert [metrics["bbox_mAP"], metrics["segm_mAP_s"]] == pytest.approx([expected] * 2)
    assert evaluation.get_settings()["protocol"] == "lvis"
