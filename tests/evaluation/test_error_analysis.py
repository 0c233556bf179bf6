"""The threshold, the confusion matrix and the error types, against brute-force computations."""

import numpy as np
import pytest

from swin_det.evaluation import evaluate
from tests.evaluation.test_matching import build_entry, load_case

CLASS_COUNT = 3


def evaluate_entries(directory, annotations, results):
    images = [dict(id=index, width=2000, height=2000) for index in range(1, 5)]
    categories = [dict(id=label, name=f"class{label}") for label in range(CLASS_COUNT)]
    content = dict(images=images, categories=categories, annotations=annotations)
    return evaluate(*load_case(directory, content, results), ["bbox"])


def generate_case(seed, instance_count=40, image_count=4, extent=150):
    generator, annotations, results = np.random.default_rng(seed), [], []
    for _ in range(instance_count):
        box = np.append(generator.uniform(20, extent, 2), generator.uniform(30, 50, 2))
        image_id, label = int(generator.integers(image_count)) + 1, int(generator.integers(3))
        annotations.append(build_entry(*box.tolist(), image_id=image_id, category_id=label))
        for _ in range(generator.integers(3)):
            label = int(generator.integers(CLASS_COUNT)) if generator.random() < 0.3 else label
            fields = dict(image_id=image_id, category_id=label, score=generator.random())
            results.append(build_entry(*(box + generator.uniform(-9, 9, 4)).tolist(), **fields))
    return annotations, results


def compute_iou(first, second):
    (x1, y1, w1, h1), (x2, y2, w2, h2) = first["bbox"], second["bbox"]
    width, height = min(x1 + w1, x2 + w2) - max(x1, x2), min(y1 + h1, y2 + h2) - max(y1, y2)
    intersection = max(width, 0) * max(height, 0)
    return intersection / (w1 * h1 + w2 * h2 - intersection)


def compute_confusion(annotations, results, threshold, keys):
    """Match by descending score among entries that agree in `keys`."""
    matrix, unmatched = np.zeros((CLASS_COUNT + 1,) * 2, int), list(annotations)
    for result in sorted(results, key=lambda entry: -entry["score"]):
        if result["score"] < threshold:
            break
        candidates = [item for item in unmatched if all(item[k] == result[k] for k in keys)]
        best = max(candidates, key=lambda item: compute_iou(item, result), default=None)
        if best and compute_iou(best, result) >= 0.5:
            unmatched.remove(best)
            matrix[best["category_id"], result["category_id"]] += 1
        else:
            matrix[-1, result["category_id"]] += 1
    for annotation in unmatched:
        matrix[annotation["category_id"], -1] += 1
    return matrix


def compute_f1(annotations, results, threshold):
    matrix = compute_confusion(annotations, results, threshold, ("image_id", "category_id"))
    return 2 * matrix.trace() / (matrix.sum() + matrix.trace())


@pytest.mark.parametrize("seed", range(6))
def test_threshold_matches_brute_force(seed, tmp_path):
    annotations, results = generate_case(seed)
    if seed % 2:  # Equal scores pass or fail together.
        results = [entry | dict(score=round(entry["score"], 1)) for entry in results]
    best = evaluate_entries(tmp_path, annotations, results).operating_point
    expected = max(compute_f1(annotations, results, entry["score"]) for entry in results)
    assert best.f1 == pytest.approx(expected)
    assert compute_f1(annotations, results, best.score_threshold) == pytest.approx(expected)


@pytest.mark.parametrize("arguments", [(0,), (1,), (2,), (3, 800, 1, 1800)])
def test_confusion_matrix_matches_brute_force(arguments, tmp_path):
    """The last case is an image that is matched in parts."""
    annotations, results = generate_case(*arguments)
    errors = evaluate_entries(tmp_path, annotations, results).errors
    expected = compute_confusion(annotations, results, 0.3, ("image_id",))
    np.testing.assert_array_equal(errors.explain_errors(0.3)[0], expected)
    by_class = compute_confusion(annotations, results, 0.3, ("image_id", "category_id"))
    counts = [mask.sum() for mask in errors.find_errors(0.3)]
    assert counts == [by_class[:, -1].sum(), by_class[-1].sum()]


def test_each_error_type_is_counted(tmp_path):
    def build_box(x, label, **fields):
        return build_entry(x, 0, 40, 40, image_id=1, category_id=label, **fields)

    annotations = [build_box(x, 0) for x in range(0, 500, 100)] + [build_box(900, 0, iscrowd=1)]
    boxes = [(0, 0), (1, 0), (100, 1), (225, 0), (325, 1), (700, 0), (900, 0)]
    results = [build_box(*box, score=0.9 - index / 100) for index, box in enumerate(boxes)]
    errors = evaluate_entries(tmp_path, annotations, results).errors
    assert errors.explain_errors(0.5)[1] == {
        "classification": 1,
        "localization": 1,
        "classification and localization": 1,
        "duplicate": 1,
        "background": 1,
        "missed": 2,
    }
    is_false_negative, is_false_positive = errors.find_errors(0.5)
    assert is_false_negative.tolist() == [False, True, True, True, True, False]
    assert is_false_positive.tolist() == [False, True, True, True, True, True]


def test_no_correct_box_gives_no_threshold(tmp_path):
    assert evaluate_entries(tmp_path, generate_case(0)[0], []).operating_point is None
