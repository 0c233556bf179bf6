"""`swin-det predict`."""

import json

import numpy as np
import pycocotools.mask
import pytest
from PIL import ExifTags, Image

from swin_det.apis.predict import predict
from swin_det.cli import main
from swin_det.errors import ConfigError
from tests.apis.helpers import generate_image
from tests.data.helpers import evaluate_entries, write_json


def write_image(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(generate_image(seed=seed)).save(path)
    return path


def run_predict(work_dir, *inputs, out, flags=()):
    return main(["predict", str(work_dir), *map(str, inputs), "--out", str(out), *flags])


def list_drawings(out):
    return sorted(p.relative_to(out / "drawn").as_posix() for p in (out / "drawn").rglob("*.*"))


def test_duplicate_base_names_have_separate_results(work_dir, detector, tmp_path):
    names = ["a/deep/x.bmp", "a/x.JPG", "a/x.png", "b/x.png"]
    paths = [write_image(tmp_path / name, seed) for seed, name in enumerate(names)]
    (tmp_path / "a/notes.txt").touch(), (tmp_path / "a/._x.png").touch()
    (tmp_path / "a/deep/loop").symlink_to(tmp_path / "a")
    assert run_predict(work_dir, tmp_path / "a", paths[3], paths[2], out=tmp_path / "out") == 0
    entries = json.loads((tmp_path / "out/predictions.json").read_text())
    assert list_drawings(tmp_path / "out") == names
    assert len({entry["image_id"] for entry in entries}) == len(names)
    for name, path in zip(names, paths, strict=True):
        image_entries = [entry for entry in entries if entry["file_name"] == name]
        assert image_entries == detector(path).to_coco(image_entries[0]["image_id"], file_name=name)


def test_unreadable_files_are_reported_and_others_processed(work_dir, tmp_path, capsys):
    good = write_image(tmp_path / "in/z.jpg")
    (tmp_path / "in/cut.jpg").write_bytes(good.read_bytes()[:900])
    (tmp_path / "in/text.png").write_text("no image")
    inputs = tmp_path / "in", tmp_path / "in/absent.jpg"
    assert run_predict(work_dir, *inputs, out=tmp_path / "out") == 1
    errors = capsys.readouterr().err
    assert all(name in errors for name in ("cut.jpg", "text.png", "absent.jpg"))
    entries = json.loads((tmp_path / "out/predictions.json").read_text())
    assert {entry["file_name"] for entry in entries} == {"z.jpg"}


def test_output_in_input_directory_can_be_repeated(work_dir, tmp_path):
    original = write_image(tmp_path / "x.png").read_bytes()
    for _ in range(2):
        assert run_predict(work_dir, tmp_path, out=tmp_path) == 0
        assert (
            list_drawings(tmp_path) == ["x.png"] and (tmp_path / "x.png").read_bytes() == original
        )


@pytest.mark.parametrize("inputs", ["drawn", "drawn/x.png", "."])
def test_input_is_never_overwritten(inputs, work_dir, tmp_path, capsys):
    write_image(tmp_path / "x.png")
    original = write_image(tmp_path / "drawn/x.png").read_bytes()
    assert run_predict(work_dir, tmp_path / inputs, out=tmp_path) == 1
    assert "would overwrite the input" in capsys.readouterr().err
    assert (tmp_path / "drawn/x.png").read_bytes() == original


def test_no_detections_and_no_drawings(work_dir, tmp_path):
    flags = "--score-threshold", "1", "--no-draw"
    assert (
        run_predict(work_dir, write_image(tmp_path / "x.png"), out=tmp_path / "out", flags=flags)
        == 0
    )
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == ["predictions.json"]
    assert json.loads((tmp_path / "out/predictions.json").read_text()) == []


def test_empty_input_directory(work_dir, tmp_path, capsys):
    assert run_predict(work_dir, tmp_path, out=tmp_path / "out") == 1
    assert "Found no images" in capsys.readouterr().err


def test_interrupt_keeps_partial_and_previous_results(detector, tmp_path):
    inputs = [write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png")]
    (tmp_path / "predictions.json").write_text("earlier")

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict(detector, inputs, tmp_path, overwrite=True, on_progress=interrupt)
    entries = json.loads((tmp_path / "predictions.partial.json").read_text())
    assert {entry["file_name"] for entry in entries} == {"a.png"}
    assert (tmp_path / "predictions.json").read_text() == "earlier"


def test_skipped_files_and_previous_drawings_are_reported(work_dir, tmp_path, capsys):
    image_directory = write_image(tmp_path / "in/j.jfif").parent
    for name in ("IMG_1.CR2", "noext", *(f"{number}.txt" for number in range(30))):
        (image_directory / name).touch()
    write_image(image_directory / "user/drawn/y.png")
    for out in (image_directory / "first", image_directory / "second"):
        assert run_predict(work_dir, image_directory, out=out) == 0
        assert list_drawings(out) == ["j.jfif", "user/drawn/y.png"]
        errors = capsys.readouterr().err
        assert "(32): 'IMG_1.CR2', 'noext'" in errors
    assert "earlier runs (1): 'first/drawn'" in errors


def test_annotations_that_ignore_exif_orientation_are_scored(work_dir, detector, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(generate_image())).save(path := tmp_path / "x.png", exif=exif)
    upright, annotations = detector(generate_image()), []
    for index, (left, top, right, bottom) in enumerate(upright.boxes.tolist()):
        if (mask := np.rot90(upright.mask(index))).any():
            rle = pycocotools.mask.encode(np.asfortranarray(mask, np.uint8))
            box = [top, 120 - right, bottom - top, right - left]
            annotations.append(
                dict(image_id=1, category_id=int(upright.labels[index]), bbox=box)
                | dict(segmentation=dict(rle, counts=rle["counts"].decode()))
            )
    content = dict(
        images=[dict(id=1, file_name="x.png", width=90, height=120)],
        categories=[dict(id=label, name=name) for label, name in enumerate(detector.classes)],
        annotations=annotations,
    )
    assert run_predict(work_dir, path, out=tmp_path / "out") == 0
    entries = json.loads((tmp_path / "out/predictions.json").read_text())
    assert entries == detector(path).to_coco(1, file_name="x.png")
    masked = [entry for index, entry in enumerate(entries) if upright.mask(index).any()]
    metrics = evaluate_entries(write_json(tmp_path / "truth.json", content), masked, tmp_path)
    assert metrics["coco/bbox_mAP"] == metrics["coco/segm_mAP"] == 1


def test_run_that_reads_no_image_replaces_nothing(work_dir, tmp_path, capsys):
    out = tmp_path / "out"
    assert run_predict(work_dir, write_image(tmp_path / "x.png"), out=out) == 0
    expected = (out / "predictions.json").read_text()
    (tmp_path / "empty.jpg").touch()
    assert run_predict(work_dir, tmp_path / "empty.jpg", out=out, flags=["--overwrite"]) == 1
    assert "No image could be read" in capsys.readouterr().err
    assert (out / "predictions.json").read_text() == expected
    assert not (out / "predictions.partial.json").exists()


@pytest.mark.parametrize("change", ["files", "pixels", "threshold", "weights", "foreign results"])
def test_results_of_other_inputs_need_overwrite(change, detector, tmp_path):
    inputs, out = [write_image(tmp_path / "a.png")], tmp_path / "out"
    expected = predict(detector, inputs, out).results_path.read_text()
    if change == "files":
        inputs = [write_image(tmp_path / "b.png")]
    elif change == "pixels":
        write_image(inputs[0], seed=1)
    elif change == "threshold":
        detector.score_threshold = 0.99
    elif change == "weights":
        detector.model.roi_head.bbox_head.fc_reg.bias += 1
    else:
        (out / ".predictions.json.inputs").unlink()
    with pytest.raises(ConfigError, match="--overwrite"):
        predict(detector, inputs, out)
    assert (out / "predictions.json").read_text() == expected
    assert predict(detector, inputs, out, overwrite=True).image_count == 1


def test_unrelated_file_is_not_replaced_by_a_drawing(detector, tmp_path):
    expected = write_image(tmp_path / "out/drawn/a.png", seed=1).read_bytes()
    with pytest.raises(ConfigError, match="--overwrite"):
        predict(detector, write_image(tmp_path / "a.png"), tmp_path / "out")
    assert (tmp_path / "out/drawn/a.png").read_bytes() == expected


def test_concurrent_run_into_one_directory_is_refused(detector, tmp_path):
    first, second = write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png")

    def start_second_run(*_):
        with pytest.raises(ConfigError, match="Another process is writing"):
            predict(detector, second, tmp_path / "out", overwrite=True)

    summary = predict(detector, first, tmp_path / "out", on_progress=start_second_run)
    entries = json.loads(summary.results_path.read_text())
    assert {entry["file_name"] for entry in entries} == {"a.png"}


def test_full_disk_leaves_valid_partial_results(detector, tmp_path):
    resource = pytest.importorskip("resource")
    inputs = [write_image(tmp_path / "a.png"), write_image(tmp_path / "b.png")]
    partial_path, limits = (
        tmp_path / "predictions.partial.json",
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )

    def limit_file_size(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (partial_path.stat().st_size + 50, limits[1]))

    try:
        with pytest.raises(ConfigError, match="Cannot write"):
            predict(detector, inputs, tmp_path, draw=False, on_progress=limit_file_size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert json.loads(partial_path.read_text()) == detector(inputs[0]).to_coco(1, file_name="a.png")


@pytest.mark.parametrize("size", [(8000, 8), (8, 8000)])
@pytest.mark.parametrize(("image_size", "status"), [("128", 1), ("640", 0)])
def test_extreme_aspect_ratio(size, image_size, status, work_dir, tmp_path, capsys):
    Image.fromarray(generate_image(*size)).save(path := tmp_path / "strip.png")
    flags = "--image-size", image_size, "--score-threshold", "0"
    assert run_predict(work_dir, path, out=tmp_path / "out", flags=flags) == status
    assert ("too thin to resize" in capsys.readouterr().err) == bool(status)
