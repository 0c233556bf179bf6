import contextlib
import copy
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_det.data import SplitSource, read_annotations
from swin_det.data.splits import select_image_rows
from swin_det.evaluation import GroundTruth
from swin_det.evaluation.coco_metrics import evaluate
from swin_det.evaluation.results import read_results
from tests.data.helpers import (
    SPECIAL_NAMES,
    build_coco,
    encode_polygons,
    evaluate_entries,
    run_command,
    write_json,
)

METRIC_NAMES = ["mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l"]


@pytest.mark.parametrize(
    ("metric_type", "published"), [("bbox", 0.5045806987), ("segm", 0.3195452759)]
)
def test_metrics_match_published_coco_api_values(metric_type, published, real_data, tmp_path):
    directory = real_data / "coco_eval"
    results = json.loads(
        (directory / f"instances_val2014_fake{metric_type}100_results.json").read_text()
    )
    metrics = evaluate_entries(directory / "instances_val2014_100.json", results, tmp_path)
    assert list(metrics) == [f"coco/{metric_type}_{name}" for name in METRIC_NAMES]
    assert metrics[f"coco/{metric_type}_mAP"] == pytest.approx(published, abs=1e-10)


def generate_case(seed):
    """Return annotations and results with crowds, all area ranges, unsorted ids and tied scores."""
    rng = np.random.default_rng(seed)
    images = [dict(id=int(n), width=320, height=240) for n in rng.permutation(50)[:6]]
    annotations, results = [], []
    for number in range(1, 41):
        box = np.r_[rng.uniform(-5, 150, 2), rng.uniform(0.2, 1, 2) * rng.choice([20, 80, 180])]
        points = rng.uniform(0, 1, (6, 2))
        image_id, category_id = images[rng.integers(5)]["id"], int(rng.choice([7, 2]))
        for copy_number in range(rng.integers(1, 6)):
            moved = (box + rng.normal(0, 0.04, 4) * box[2:].min() * copy_number).round(2)
            polygons = [(moved[:2] + points * moved[2:]).round(2).ravel().tolist()]
            item = dict(image_id=image_id, category_id=category_id, bbox=moved.tolist())
            if copy_number == 0:
                fields = dict(id=number, area=box[2] * box[3] / 2, iscrowd=int(rng.random() < 0.1))
                annotations.append(dict(item, segmentation=polygons, **fields))
            else:
                mask = encode_polygons(polygons, 240, 320)
                results.append(dict(item, segmentation=mask, score=round(rng.random(), 1)))
    results += [dict(item, image_id=images[rng.integers(6)]["id"]) for item in results[:10]]
    categories = [dict(id=n, name=f"c{n}") for n in (7, 2, 4)]
    return dict(info={}, images=images, annotations=annotations, categories=categories), results


def run_pycocotools(content, results, metric_type, limit):
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = copy.deepcopy(content)
        ground_truth.createIndex()
        other = "segmentation" if metric_type == "bbox" else "bbox"
        entries = [{key: item[key] for key in item if key != other} for item in results]
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(entries), metric_type)
        evaluator.params.maxDets = [1, 2, limit]
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator


def get_pycocotools_metrics(content, results, metric_type, limit):
    evaluator = run_pycocotools(content, results, metric_type, limit)
    # Its summary takes the first metric at 100 detections, whatever the limit.
    precision = evaluator.eval["precision"][..., 0, -1]
    values = [precision[precision > -1].mean(), *evaluator.stats[1:6]]
    return {
        f"coco/{metric_type}_{name}": value
        for name, value in zip(METRIC_NAMES, values, strict=True)
    }


@given(seed=st.integers(0, 2**32), limit=st.sampled_from([3, 100, 300]))
def test_metrics_match_pycocotools(seed, limit, tmp_path_factory):
    directory = tmp_path_factory.mktemp("case")
    content, results = generate_case(seed)
    file = write_json(directory / "ground_truth.json", content)
    expected = get_pycocotools_metrics(content, results, "bbox", limit)
    expected |= get_pycocotools_metrics(content, results, "segm", limit)
    metrics = evaluate_entries(file, results, directory, "--max-detections", limit)
    assert metrics.pop("max_dets", 100) == limit
    assert metrics == pytest.approx(expected, abs=1e-12)


def test_pr_curves_match_pycocotools(tmp_path):
    content, results = generate_case(0)
    annotations = read_annotations(write_json(tmp_path / "ground_truth.json", content))
    instances = read_results(
        write_json(tmp_path / "results.json", results), annotations
    ).predictions
    ground_truth = GroundTruth(
        annotations, annotations.categories.names, np.arange(len(annotations.images))
    )
    curves = evaluate(ground_truth, instances, ["segm"]).stats["segm"].pr_curves
    precision = run_pycocotools(content, results, "segm", 100).eval["precision"]
    assert list(curves) == [0.5, 0.75]
    assert np.allclose(list(curves.values()), precision[[0, 5], ..., 0, -1].transpose(0, 2, 1))


@pytest.fixture
def ground_truth(tmp_path):
    return write_json(tmp_path / "ground_truth.json", build_coco())


def build_perfect_results(**fields):
    return [{**item, "score": 0.9, **fields} for item in build_coco()["annotations"]]


def test_empty_results_score_zero(ground_truth, tmp_path):
    metrics = evaluate_entries(ground_truth, [], tmp_path)
    assert metrics["coco/bbox_mAP"] == metrics["coco/segm_mAP"] == 0


def test_names_take_precedence_over_ids(ground_truth, tmp_path):
    results = [
        dict(
            item,
            image_id=0,
            file_name=f"photos/train{item['image_id']}.png",
            category_id=0,
            category_name=build_coco()["categories"][item["category_id"] - 1]["name"],
        )
        for item in build_perfect_results()
    ]
    results += [dict(results[0], file_name="other.png"), dict(results[0], category_name="plum")]
    file = write_json(tmp_path / "results.json", results)
    status, out, err = run_command("evaluate", ground_truth, file, "--json")
    assert (status, json.loads(out)["coco/segm_mAP"]) == (0, 1)
    assert "'other.png'" in err and "'plum'" in err


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (build_coco(), "is an annotation file"),
        (build_perfect_results(image_id=77), "does not list (1): image_id 77"),
        (build_perfect_results(file_name="other.png"), "does not list (1): 'other.png'"),
        (build_perfect_results(category_id=0), "not a model's label indices"),
        (
            build_perfect_results(category_name="Fig"),
            "'Fig' (it has 'fig'). Nothing is left to evaluate",
        ),
        (build_perfect_results(score=None), 'no numeric "score" (15)'),
        (build_perfect_results(bbox=[1, 2], segmentation=None), 'no "bbox" of four numbers'),
        (
            build_perfect_results(segmentation=dict(size=[5, 5], counts=[5, 20])),
            "not of their image's size",
        ),
        (
            build_perfect_results(file_name="a/train1.png")
            + build_perfect_results(file_name="b/train1.png"),
            "share one",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_results_are_refused(results, message, ground_truth, tmp_path):
    status, out, err = run_command(
        "evaluate", ground_truth, write_json(tmp_path / "results.json", results)
    )
    assert (status, out) == (1, "") and message in err


def test_placeholder_category_is_reported(tmp_path):
    content = build_coco()
    content["categories"].append(dict(id=0, name="_background_"))
    results = write_json(
        tmp_path / "b.json", build_perfect_results(category_id=0) + build_perfect_results()
    )
    status, _, err = run_command("evaluate", write_json(tmp_path / "a.json", content), results)
    assert status == 0 and "category_id 0 (a placeholder)" in err


def test_class_table_prints_names_verbatim(tmp_path):
    content = build_coco(classes=SPECIAL_NAMES)
    results = [dict(item, score=1) for item in content["annotations"] if item["category_id"] > 1]
    files = write_json(tmp_path / "a.json", content), write_json(tmp_path / "b.json", results)
    rows = [line.split() for line in run_command("evaluate", *files)[1].splitlines()]
    assert [SPECIAL_NAMES[0], "5", *["0.000"] * 4] in rows
    assert all([name, "5", *["1.000"] * 4] in rows for name in SPECIAL_NAMES[1:])


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "look like x1, y1, x2, y2"),
        (lambda x, y, w, h: [x / 64, y / 48, w / 64, h / 48], "look normalized"),
        (lambda x, y, w, h: [x + 50, y + 40, w, h], "far outside their image"),
        (lambda *box: box, ""),
    ],
)
def test_wrong_box_format_is_refused(rewrite, message, ground_truth, tmp_path):
    results = [
        dict(item, bbox=rewrite(*item["bbox"])) for item in build_perfect_results(segmentation=None)
    ]
    status, _, err = run_command(
        "evaluate", ground_truth, write_json(tmp_path / "results.json", results)
    )
    assert status == bool(err) == bool(message) and message in err


def test_holdout_flag_is_suggested_for_holdout_results(ground_truth, tmp_path):
    suggested_rows = []
    for image_id in range(1, 6):
        file = write_json(tmp_path / "results.json", build_perfect_results(image_id=image_id))
        if "--holdout" in run_command("evaluate", ground_truth, file)[2]:
            suggested_rows.append(image_id - 1)
    rows = select_image_rows(
        read_annotations(ground_truth), SplitSource(ground_truth, tmp_path, "val")
    )
    assert suggested_rows == rows.tolist() != []


def test_directory_argument_lists_json_files(ground_truth, tmp_path):
    status, _, err = run_command("evaluate", ground_truth, tmp_path)
    assert status == 1 and "is a directory" in err and str(ground_truth) in err
