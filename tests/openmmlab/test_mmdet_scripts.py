"""mmdet's own scripts, through `swin_det.launch`, and SAHI, on a work dir and on its config."""

import json
import pickle
import re

import pytest
from mmengine.config import Config
from PIL import Image
from pycocotools import mask as mask_utils

import swin_det
from swin_det import launch
from tests.checkpoint.narrow_detectors import build_narrow_config, load_stock_config
from tests.openmmlab.detectors import MMDET_FILES
from tests.openmmlab.training.helpers import Project, read_metrics

RESOLVED_CONFIG, CHECKPOINT = "run/narrow.py", "run/epoch_8.pth"
# The second has "auto" values, and names its dataset only by `data_root`.
CONFIGS = pytest.mark.parametrize("config", [RESOLVED_CONFIG, "narrow.py"])


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run that detects something, with the `results.*` files of its last checkpoint."""
    project = Project(tmp_path_factory.mktemp("scripts"), val=4)
    annotations = json.loads((project.data / "val.json").read_text())
    for category in annotations["categories"]:
        category["supercategory"] = "rectangle"  # coco_error_analysis.py requires it.
    for annotation in annotations["annotations"]:
        annotation.update(area=annotation["bbox"][2] * annotation["bbox"][3], iscrowd=0)
    (project.data / "val.json").write_text(json.dumps(annotations))
    project.configure(
        "data_root = 'data'\n"
        "train_cfg = dict(max_epochs=8, val_interval=4)\n"
        "default_hooks = dict(logger=dict(interval=1))\n"
        "model['test_cfg']['rcnn']['score_thr'] = 0.0\n"
        "test_evaluator = dict(outfile_prefix='results')"
    )
    project.train().assert_success()
    project.command("test", RESOLVED_CONFIG, CHECKPOINT, "--out", "results.pkl").assert_success()
    return project


@pytest.fixture
def run_script(project):
    def run(name, *arguments):
        script = MMDET_FILES / "tools" / name
        result = project.command(launch.__file__, script, *arguments, env=dict(MPLBACKEND="agg"))
        assert result.status == 0, result.out + result.err
        return result.out

    return run


@pytest.fixture
def expected_map(project):
    score = read_metrics(project.root / "run")["coco/bbox_mAP"]
    assert score > 0
    return pytest.approx(score, abs=1e-6)


def list_names(directory, pattern="*"):
    return sorted(path.name for path in directory.glob(pattern))


def test_analyze_logs(project, run_script, tmp_path):
    (log,) = project.root.glob("run/*/vis_data/scalars.json")
    script = "analysis_tools/analyze_logs.py"
    assert re.search(r"average iter time: \d", run_script(script, "cal_train_time", log))
    for key, interval in (("loss", 1), ("bbox_mAP", 4)):
        options = ["--keys", key, "--eval-interval", interval, "--out", tmp_path / f"{key}.png"]
        run_script(script, "plot_curve", log, *options)
    assert list_names(tmp_path) == ["bbox_mAP.png", "loss.png"]


def test_analyze_results(run_script, tmp_path):
    run_script("analysis_tools/analyze_results.py", RESOLVED_CONFIG, "results.pkl", tmp_path)
    names = list_names(tmp_path, "good/*.png") + list_names(tmp_path, "bad/*.png")
    assert sorted(name[:5] for name in names) == [f"val_{index}" for index in range(4)]


@pytest.mark.parametrize("task", ["dataloader", "dataset"])
def test_benchmark(run_script, task):
    options = ["--task", task, "--dataset-type", "train", "--max-iter", 3, "--num-warmup", 1]
    assert "Overall fps" in run_script("analysis_tools/benchmark.py", "narrow.py", *options)


@CONFIGS
def test_browse_dataset(run_script, tmp_path, config):
    options = ["--output-dir", tmp_path, "--not-show"]
    options += ["--cfg-options", "train_dataloader.dataset.indices=2"]
    run_script("analysis_tools/browse_dataset.py", config, *options)
    assert list_names(tmp_path) == ["train_0.png", "train_1.png"]


def test_cfg_options_take_part_in_resolving_a_shipped_config(run_script, tmp_path):
    options = ["--cfg-options", "data_root=data", "train_dataloader.dataset.indices=1"]
    options += ["--output-dir", tmp_path, "--not-show"]
    run_script("analysis_tools/browse_dataset.py", "finetune.py", *options)
    assert max(Image.open(tmp_path / "train_0.png").size) == 384


def test_missing_dataset_is_explained(project):
    script = MMDET_FILES / "tools/analysis_tools/browse_dataset.py"
    project.command(launch.__file__, script, "finetune.py").assert_error("error:", "data/coco")


@pytest.mark.slow  # It forks 48 processes.
def test_coco_error_analysis(run_script, tmp_path):
    options = ["--ann", "data/val.json", "--types", "segm"]
    run_script("analysis_tools/coco_error_analysis.py", "results.segm.json", tmp_path, *options)
    assert "segm-allclass-allarea.png" in list_names(tmp_path / "segm")


def test_confusion_matrix(run_script, tmp_path):
    run_script("analysis_tools/confusion_matrix.py", "narrow.py", "results.pkl", tmp_path)
    assert list_names(tmp_path) == ["confusion_matrix.png"]


@CONFIGS
def test_eval_metric(run_script, expected_map, config):
    output = run_script("analysis_tools/eval_metric.py", config, "results.pkl")
    assert float(re.search(r"'coco/bbox_mAP': ([\d.e-]+)", output)[1]) == expected_map


def test_get_flops_counts_as_for_mmdets_modules(project, run_script, tmp_path):
    loader = Config.fromfile(project.root / RESOLVED_CONFIG).val_dataloader
    loader.dataset.pipeline[1].update(scale=(224, 224), keep_ratio=False)  # No window is padded.
    counts = []
    for source in ("mask_rcnn_swin_t.py", load_stock_config()):
        config = dict(model=build_narrow_config(source).model, val_dataloader=loader)
        Config(config).dump(tmp_path / "model.py")
        output = run_script("analysis_tools/get_flops.py", tmp_path / "model.py", "--num-images", 1)
        counts.append(list(map(float, re.search(r"Flops: (.+)G\nParams: (.+)M", output).groups())))
    assert counts[0] == pytest.approx(counts[1], rel=0.02)


def test_print_config(project, run_script, tmp_path):
    run_script("misc/print_config.py", RESOLVED_CONFIG, "--save-path", tmp_path / "saved.py")
    saved, expected = (
        Config.fromfile(path) for path in (tmp_path / "saved.py", project.root / RESOLVED_CONFIG)
    )
    assert saved.to_dict() == expected.to_dict()


def test_test_robustness_and_robustness_eval(run_script, expected_map, tmp_path):
    options = ["--corruptions", "None", "--out", tmp_path / "clean.pkl", "--work-dir", tmp_path]
    run_script("analysis_tools/test_robustness.py", RESOLVED_CONFIG, CHECKPOINT, *options)
    results = tmp_path / "clean_results.pkl"
    assert pickle.loads(results.read_bytes())["None"][0]["coco/bbox_mAP"] == expected_map
    assert "Clean Data" in run_script("analysis_tools/robustness_eval.py", results, "--prints", "P")


@pytest.mark.parametrize("config", [None, RESOLVED_CONFIG, "narrow.py"])
def test_sahi_gives_the_detections_of_detector(project, monkeypatch, config):
    sahi = pytest.importorskip("sahi")
    from sahi.predict import get_prediction, get_sliced_prediction

    monkeypatch.chdir(project.root)
    image = "data/images/val_0.png"
    expected = swin_det.Detector(CHECKPOINT, device="cpu", score_threshold=0.05)(image)
    model = sahi.AutoDetectionModel.from_pretrained(
        "mmdet", CHECKPOINT, config_path=config, confidence_threshold=0.05, device="cpu"
    )
    actual = get_prediction(image, model).object_prediction_list
    assert actual[0].category.name == ("red", "green")[expected.labels[0]]
    assert actual[0].score.value == pytest.approx(expected.scores[0], abs=1e-4)
    # SAHI takes the box of a mask's polygon.
    assert actual[0].bbox.to_xywh() == pytest.approx(mask_utils.toBbox(expected.masks[0]), abs=1)
    sliced = get_sliced_prediction(image, model, slice_height=40, slice_width=40, verbose=0)
    assert sliced.object_prediction_list
