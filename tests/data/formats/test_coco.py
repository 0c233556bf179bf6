"""Each common variant of the COCO format gives the reference file's samples and metrics."""

import json
import unicodedata
from itertools import groupby

import numpy as np
import pycocotools.mask
import pytest
from PIL import ExifTags, Image

from swin_det.data import image_files, open_dataset
from tests.data.helpers import (
    CLASSES,
    HEIGHT,
    WIDTH,
    build_coco,
    collect_samples,
    convert_to_results,
    encode_polygons,
    evaluate_entries,
    generate_pixels,
    get_expected_samples,
    write_dataset,
    write_json,
)


def update_records(key, get_fields):
    def edit(content, split):
        for record in content[key]:
            record.update(get_fields(record))

    return edit


def delete_fields(key, *fields):
    def edit(content, split):
        for record in content[key]:
            for field in fields:
                del record[field]

    return edit


def renumber_categories(train, val=None):
    def edit(content, split):
        ids = dict(enumerate(val if val and split == "val" else train, 1))
        update_records("categories", lambda c: dict(id=ids[c["id"]]))(content, split)
        update_records("annotations", lambda a: dict(category_id=ids[a["category_id"]]))(
            content, split
        )

    return edit


def add_placeholder(name, parent=""):
    def edit(content, split):
        update_records("categories", lambda c: dict(supercategory=parent))(content, split)
        content["categories"].insert(0, dict(id=0, name=name, supercategory="none"))

    return edit


def map_image_ids(convert):
    def edit(content, split):
        update_records("images", lambda i: dict(id=convert(i["id"])))(content, split)
        update_records("annotations", lambda a: dict(image_id=convert(a["image_id"])))(
            content, split
        )

    return edit


def format_file_names(pattern):
    return update_records("images", lambda i: dict(file_name=pattern.format(i["file_name"])))


def map_segmentations(variant):
    return update_records("annotations", lambda a: dict(segmentation=variant(a["segmentation"])))


def encode_uncompressed(polygons):
    flat = pycocotools.mask.decode(encode_polygons(polygons)).ravel(order="F").tolist()
    runs = [0] * flat[0] + [len(list(run)) for _, run in groupby(flat)]
    return dict(size=[HEIGHT, WIDTH], counts=runs)


def reverse_lists(content, split):
    for key in ("images", "annotations", "categories"):
        content[key].reverse()


def drop_info(content, split):
    del content["info"], content["licenses"]


def negate_box_size(item):
    x, y, w, h = item["bbox"]
    return dict(bbox=[x + w, y + h, -w, -h])


VARIANTS = {
    "reference": None,
    "category ids from 0": renumber_categories([0, 1, 2]),
    "category ids with gaps": renumber_categories([3, 17, 90]),
    "category ids numbered differently in val": renumber_categories([1, 2, 3], [3, 1, 2]),
    "category ids as strings": renumber_categories(["1", "2", "10"]),
    "category ids as words": renumber_categories(["a", "b", "c"]),
    "spaces around names": update_records("categories", lambda c: dict(name=f" {c['name']}\u00a0")),
    "spaces around file names": format_file_names(" {} "),
    "lists out of order": reverse_lists,
    "labelme's background": add_placeholder("_background_"),
    "roboflow's parent": add_placeholder("fruit", "fruit"),
    "roboflow's parent named as a class": add_placeholder("fig", "fig"),
    "annotation ids from 0": update_records("annotations", lambda a: dict(id=a["id"] - 1)),
    "annotation ids repeated": update_records("annotations", lambda a: dict(id=1)),
    "annotation ids as strings": update_records("annotations", lambda a: dict(id=f"a{a['id']}")),
    "no annotation ids, area or iscrowd": delete_fields("annotations", "id", "area", "iscrowd"),
    "area 0": update_records("annotations", lambda a: dict(area=0)),
    "iscrowd as text": update_records("annotations", lambda a: dict(iscrowd="0")),
    "iscrowd null": update_records("annotations", lambda a: dict(iscrowd=None)),
    "no info or licenses": drop_info,
    "image ids from 0": map_image_ids(lambda n: n - 1),
    "image ids as words": map_image_ids("img-{}".format),
    "image ids past 64 bits": map_image_ids(lambda n: 2**70 + n),
    "image ids as strings on one side": update_records("images", lambda i: dict(id=str(i["id"]))),
    "image ids as floats": update_records(
        "annotations", lambda a: dict(image_id=float(a["image_id"]))
    ),
    "an image listed twice": lambda content, split: content["images"].append(content["images"][0]),
    "sizes as text": update_records(
        "images", lambda i: dict(width=str(WIDTH), height=f"{HEIGHT}.0")
    ),
    "no sizes": delete_fields("images", "width", "height"),
    "compressed rle": map_segmentations(encode_polygons),
    "uncompressed rle": map_segmentations(encode_uncompressed),
    "a list of rles": map_segmentations(
        lambda polygons: [encode_polygons([part]) for part in polygons]
    ),
    "polygons as points": map_segmentations(
        lambda ps: [np.reshape(p, (-1, 2)).tolist() for p in ps]
    ),
    "coordinates as text": map_segmentations(lambda ps: [list(map(str, p)) for p in ps]),
    "an extra two-point part": map_segmentations(lambda polygons: [*polygons, [1, 1, 2, 2]]),
    "no boxes": delete_fields("annotations", "bbox"),
    "empty boxes": update_records(
        "annotations", lambda a: dict(bbox=[[], None, [0, 0, 0, 0]][a["id"] % 3])
    ),
    "negative box sizes": update_records("annotations", negate_box_size),
    "boxes as text": update_records("annotations", lambda a: dict(bbox=list(map(str, a["bbox"])))),
    "backslashes": format_file_names("images\\{}"),
    "a directory prefix": format_file_names("images/{}"),
    "a parent-relative path": format_file_names("../../label-studio/media/upload/1/{}"),
    "a windows path": format_file_names("C:\\Users\\Ana María\\写真\\{}"),
    "a unix path": format_file_names("/home/nobody/my data/{}"),
    "another letter case": update_records(
        "images", lambda i: dict(file_name=i["file_name"].upper())
    ),
}


def build_shifted_results(split):
    """Return the reference validation instances, shifted, with this variant's ids."""
    ids = split.annotations.categories.get_ids(CLASSES)
    by_name = {path.rsplit("/")[-1]: row for path, row in zip(split.paths, split.rows, strict=True)}
    return [
        dict(
            image_id=split.annotations.images.get_id(by_name[f"val{item['image_id']}.png"]),
            category_id=ids[item["category_id"] - 1],
            bbox=[item["bbox"][0] + item["id"] % 4, *item["bbox"][1:]],
            segmentation=encode_polygons(
                [np.add(p, item["id"] % 3 / 2) for p in item["segmentation"]]
            ),
            score=item["id"] / 100,
        )
        for item in build_coco("val")["annotations"]
    ]


@pytest.fixture(scope="module")
def reference_metrics(tmp_path_factory):
    root = write_dataset(tmp_path_factory.mktemp("reference"))
    val = open_dataset(root).splits["val"]
    metrics = evaluate_entries(val.source.annotations, build_shifted_results(val), root)
    assert 0.1 < metrics["coco/segm_mAP"] < metrics["coco/bbox_mAP"] < 0.9
    return metrics


def assert_matches_reference(root, reference_metrics):
    dataset = open_dataset(root)
    val = dataset.splits["val"]
    assert (dataset.classes, dataset.problems, dataset.has_masks) == (CLASSES, [], True)
    assert collect_samples(dataset) == {
        name: get_expected_samples(build_coco(name)) for name in ("train", "val")
    }
    metrics = evaluate_entries(val.source.annotations, build_shifted_results(val), root)
    assert metrics == pytest.approx(reference_metrics, abs=1e-12)
    perfect = evaluate_entries(val.source.annotations, convert_to_results(val), root)
    assert [perfect["coco/bbox_mAP"], perfect["coco/segm_mAP"]] == pytest.approx([1, 1])
    # The file's own annotation records, unchanged, are valid results too.
    records = json.loads(val.source.annotations.read_bytes())["annotations"]
    verbatim = evaluate_entries(val.source.annotations, [dict(r, score=1) for r in records], root)
    assert "coco/segm_mAP" in verbatim and verbatim.items() <= perfect.items()


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_matches_reference(variant, tmp_path, reference_metrics):
    assert_matches_reference(write_dataset(tmp_path, VARIANTS[variant]), reference_metrics)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_windows_encodings_match_reference(encoding, tmp_path, reference_metrics):
    for path in write_dataset(tmp_path).glob("annotations/*"):
        text = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n")
        path.write_bytes(text.encode(encoding))
    assert_matches_reference(tmp_path, reference_metrics)


def save_with_orientation(path, array, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(array).save(path, "PNG", exif=exif)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("applies_exif", [True, False])
def test_orientation_follows_annotation_tool(
    applies_exif, large, tmp_path, reference_metrics, monkeypatch
):
    """The size cannot show a 180° rotation, so it follows the images rotated by 90°."""
    if large:
        monkeypatch.setattr(image_files, "MAX_DECODED_PIXELS", 0)
    for path in write_dataset(tmp_path).glob("images/*[123].png"):
        orientation, rotation_count = {"1": (6, 1), "2": (3, 2), "3": (8, 3)}[path.stem[-1]]
        save_with_orientation(
            path, np.rot90(generate_pixels(path.name), rotation_count * applies_exif), orientation
        )
    assert_matches_reference(tmp_path, reference_metrics)
    assert len(open_dataset(tmp_path).notes) == (not applies_exif)


@pytest.mark.parametrize(
    ("written", "on_disk"),
    [
        ("my photo 榛子.png", "my photo 榛子.png"),
        ("really a png.jpg", "really a png.jpg"),
        ("my%20photo.png", "my photo.png"),
        ("caf\u00e9.png", unicodedata.normalize("NFD", "caf\u00e9.png")),
        ("deep.png", "batch 1/deep.png"),
    ],
)
def test_file_name_is_resolved(written, on_disk, tmp_path):
    def rename(content, split):
        if split == "train":
            content["images"][0]["file_name"] = written

    images = write_dataset(tmp_path, rename) / "images"
    (images / on_disk).parent.mkdir(exist_ok=True)
    (images / "train1.png").rename(images / on_disk)
    assert collect_samples(open_dataset(tmp_path))["train"] == get_expected_samples(build_coco())


@pytest.mark.parametrize("nested", [lambda xy: xy, lambda xy: np.reshape(xy, (-1, 2)).tolist()])
def test_single_polygon_needs_no_outer_list(nested, tmp_path):
    dataset = open_dataset(
        write_dataset(tmp_path, map_segmentations(lambda parts: nested(parts[0])))
    )
    polygon = build_coco()["annotations"][0]["segmentation"][0]
    assert dataset.splits["train"].get_instances(0, CLASSES).masks[0] == encode_polygons([polygon])


def test_category_ids_are_preserved(tmp_path):
    dataset = open_dataset(write_dataset(tmp_path, renumber_categories([3, 17, 90], [2, 0, 1])))
    assert dataset.category_ids == (3, 17, 90)
    assert dataset.splits["val"].annotations.categories.get_ids(dataset.classes) == (2, 0, 1)


def test_class_without_instances_is_kept(real_data):
    dataset = open_dataset(real_data / "tiny_coco")
    assert (len(dataset.classes), dataset.category_ids[-1]) == (80, 90)
    assert [(len(s), s.instance_count) for s in dataset.splits.values()] == [(50, 470), (50, 382)]
    assert dataset.detection_limit == 100


def test_class_names_are_unicode_normalized(tmp_path):
    def rename(content, split):
        content["categories"][0]["name"] = "caf\u00e9" if split == "val" else "cafe\u0301"

    dataset = open_dataset(write_dataset(tmp_path, rename))
    assert (dataset.classes, dataset.problems) == (("caf\u00e9", *CLASSES[1:]), [])


def test_partial_supercategory_is_a_class(tmp_path):
    def add(content, split):
        content["categories"][0]["supercategory"] = "plum"
        content["categories"].append(dict(id=0, name="plum"))

    assert open_dataset(write_dataset(tmp_path, add)).classes == ("plum", *CLASSES)


def test_validation_only_class_is_kept_and_reported(tmp_path):
    def rename(content, split):
        content["categories"][0]["name"] = "date" if split == "train" else "plum"

    dataset = open_dataset(write_dataset(tmp_path, rename))
    assert (dataset.classes, dataset.category_ids) == ((*CLASSES, "plum"), (1, 2, 3, 4))
    assert "none to train on (1): 'plum'" in dataset.problems[0].text


@pytest.mark.parametrize(
    "edit", [delete_fields("annotations", "segmentation"), map_segmentations(lambda _: [])]
)
def test_boxes_only_are_evaluated_without_segmentations(edit, tmp_path, reference_metrics):
    dataset = open_dataset(write_dataset(tmp_path, edit))
    val = dataset.splits["val"]
    assert not dataset.has_masks and not dataset.problems and "only boxes" in dataset.notes[0]
    metrics = evaluate_entries(val.source.annotations, build_shifted_results(val), tmp_path)
    assert metrics == {key: ap for key, ap in reference_metrics.items() if "bbox" in key}
    assert (
        evaluate_entries(val.source.annotations, convert_to_results(val), tmp_path)["coco/bbox_mAP"]
        == 1
    )


@pytest.mark.parametrize("empty_segmentation", [None, [], [[]], [[1, 1, 9, 9]], {}])
def test_instance_without_mask_counts_for_boxes_only(empty_segmentation, tmp_path):
    root = write_dataset(
        tmp_path, lambda c, _: c["annotations"][0].update(segmentation=empty_segmentation)
    )
    dataset = open_dataset(root)
    dataset.require_usable()
    val = dataset.splits["val"]
    assert val.instance_count == 15 and val.get_instances(0, CLASSES).masks[0] is None
    assert "a box but no mask" in dataset.problems[0].text
    results = convert_to_results(val)
    assert evaluate_entries(val.source.annotations, results, root)[
        "coco/segm_mAP"
    ] == pytest.approx(1)
    # A mask for it is not a false positive, but a missing box is a false negative.
    results[0].update(
        segmentation=encode_polygons(build_coco("val")["annotations"][0]["segmentation"]), score=2
    )
    assert evaluate_entries(val.source.annotations, results, root)[
        "coco/segm_mAP"
    ] == pytest.approx(1)
    assert evaluate_entries(val.source.annotations, results[1:], root)["coco/bbox_mAP"] < 0.95


def test_box_far_from_polygon_is_reported_and_kept(tmp_path):
    root = write_dataset(tmp_path, lambda c, _: c["annotations"][4].update(bbox=[60, 44, 3, 3]))
    dataset = open_dataset(root)
    assert "far from their mask" in dataset.problems[0].text
    assert "id 5 in 'train2.png'" in dataset.problems[0].text
    assert dataset.splits["train"].get_instances(1, CLASSES).boxes[1].tolist() == [60, 44, 63, 47]


def test_images_without_annotations_are_kept(tmp_path):
    def clear_first_image(content, split):
        del content["annotations"][:3]

    dataset = open_dataset(write_dataset(tmp_path, clear_first_image))
    val = dataset.splits["val"]
    assert dataset.splits["train"].instances_per_image.tolist() == [0, 3, 3, 3, 3]
    assert (
        evaluate_entries(val.source.annotations, convert_to_results(val), tmp_path)["coco/bbox_mAP"]
        == 1
    )


def test_crowded_image_does_not_cap_recall(tmp_path):
    boxes = [[3 * (n % 20), 3 * (n // 20), 2, 2] for n in range(300)]
    crowded = [dict(image_id=1, category_id=1, bbox=box) for box in boxes]
    dataset = open_dataset(write_dataset(tmp_path, lambda c, _: c.update(annotations=crowded)))
    assert (dataset.max_instances, dataset.detection_limit) == (300, 600)
    file = write_json(tmp_path / "crowded.json", dict(build_coco(), annotations=crowded))
    results = [dict(item, score=1) for item in crowded]
    assert evaluate_entries(file, results, tmp_path)["coco/bbox_mAP"] == 1
    capped = evaluate_entries(file, results, tmp_path, "--max-detections", 100)
    assert capped["coco/bbox_mAP"] == pytest.approx(34 / 101)
