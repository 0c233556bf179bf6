"""`swin_det.train` and `swin_det.test` in one process, as a notebook calls them."""

import json
import pickle
import random
import shutil
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image

import swin_det
from swin_det.errors import CheckpointError, ConfigError, SwinDetError
from swin_det.openmmlab.training import SwinRunner, distributed
from swin_det.openmmlab.training.outputs import RunResult
from tests.openmmlab.training.fault_injection import FaultInjectionHook
from tests.openmmlab.training.helpers import load_checkpoint, read_metrics, write_dataset

WORK_DIR = Path("work_dir")


@pytest.fixture(autouse=True)
def unpack_trained_run(tmp_path, monkeypatch):
    """Change to a directory with tiny.py, data/ and a trained work_dir/."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).with_name("format_1_run.zip"))
    write_dataset(tmp_path / "data")


def train(**options):
    return swin_det.train("tiny.py", **dict(image_size=64, batch_size=2, verbose=False) | options)


def evaluate(checkpoint=WORK_DIR, **options):
    return swin_det.test("tiny.py", checkpoint, verbose=False, **options)


def test_the_functions_return_their_results_and_can_be_quiet(capsys):
    trained = train(epochs=1, load_from=WORK_DIR, device="cpu")
    assert trained.checkpoint == Path("work_dirs/tiny/epoch_1.pth").absolute()
    assert trained.report.exists() and list(trained.best_checkpoints.values()) == [
        trained.metrics["coco/segm_mAP"]
    ]
    tested = evaluate(trained.work_dir)
    assert tested.metrics == trained.metrics and tested.split == "val"
    assert read_metrics(tested.work_dir)["max_dets"] == 100
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("options", [dict(epochs=0), dict(batch_size=1.5), dict(device="tpu")])
def test_an_invalid_argument_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        train(**options)


def test_detections_do_not_depend_on_the_batch_size():
    detections = []
    for batch_size in (1, 5):
        evaluate(batch_size=batch_size, image_size=100, out=f"{batch_size}.pkl")
        samples = pickle.loads(Path(f"{batch_size}.pkl").read_bytes())
        detections.append(
            [(s["batch_input_shape"], s["pred_instances"]["scores"]) for s in samples]
        )
    assert len({shape for shape, _ in detections[0]}) > 1
    torch.testing.assert_close(detections[1], detections[0], rtol=0, atol=1e-5)


def test_outputs_of_other_inputs_are_replaced_only_with_overwrite():
    outputs = dict(out="predictions.pkl", show_dir="drawings")
    expected = evaluate(**outputs).metrics
    assert evaluate(**outputs).metrics == expected
    for options in (
        dict(split="train"),
        dict(work_dir=WORK_DIR),
        dict(image_size=96, work_dir="other", out="predictions.pkl"),
        dict(image_size=96, work_dir="other", show_dir="drawings"),
    ):
        with pytest.raises(ConfigError, match="--overwrite"):
            evaluate(**options)
    assert read_metrics(WORK_DIR / "test")["split"] == "val"
    evaluate(split="train", overwrite=True)
    assert read_metrics(WORK_DIR / "test")["split"] == "train"


def test_another_window_size_is_refused_for_testing_and_resuming():
    options = {"model.backbone.window_size": 6}
    with pytest.raises(CheckpointError, match="window"):
        evaluate(cfg_options=options)
    with pytest.raises(CheckpointError, match="another model"):
        train(work_dir=WORK_DIR, resume=True, cfg_options=options)


def test_load_from_matches_permuted_classes_by_name():
    expected = read_metrics(WORK_DIR)["coco/segm_mAP"]
    for path in Path("data").glob("*.json"):
        content = json.loads(path.read_text())
        for item in content["categories"] + content["annotations"]:
            key = "category_id" if "category_id" in item else "id"
            item[key] = 20 - item[key]
        path.write_text(json.dumps(content))
    result = train(epochs=1, load_from=WORK_DIR, cfg_options={"optim_wrapper.optimizer.lr": 0.0})
    assert load_checkpoint(result.checkpoint)["meta"]["dataset_meta"]["classes"] == ("green", "red")
    assert result.metrics["coco/segm_mAP"] == pytest.approx(expected, abs=1e-6)


def test_the_best_score_is_recomputed_on_a_changed_validation_set():
    previous_score = read_metrics(WORK_DIR)["coco/segm_mAP"]
    for path in sorted(Path("data/images").glob("val_*"))[:3]:
        Image.new("RGB", Image.open(path).size).save(path)
    result = train(work_dir=WORK_DIR, resume=True)
    (score,) = result.best_checkpoints.values()
    assert result.metrics["coco/segm_mAP"] <= score < previous_score
    assert evaluate().metrics["coco/segm_mAP"] == pytest.approx(score, abs=1e-6)


def test_rolling_back_keeps_the_later_checkpoints():
    options = {"default_hooks.checkpoint.interval": 1, "default_hooks.checkpoint.max_keep_ckpts": 3}
    work_dir = train(epochs=3, cfg_options=options).work_dir
    later = {path.name: path.read_bytes() for path in work_dir.glob("*epoch_[23].pth")}
    with pytest.raises(CheckpointError, match="schedule ends"):
        train(resume=work_dir, epochs=2)
    train(resume=work_dir / "epoch_1.pth", epochs=2)
    (archive,) = work_dir.glob("before_rollback_*")
    assert len(later) == 3
    assert {path.name: path.read_bytes() for path in archive.glob("*.pth")} == later
    assert Path((work_dir / "last_checkpoint").read_text()) == work_dir / "epoch_2.pth"


def test_a_config_that_cannot_validate_fails_before_the_first_step():
    with pytest.raises(SwinDetError, match="unknown_option"):
        options = {"model.test_cfg.rcnn.nms.unknown_option": 1, "model.test_cfg.rcnn.score_thr": 0}
        train(epochs=1, cfg_options=options)
    assert not list(Path("work_dirs").rglob("*.pth"))


def test_warnings_of_mmengine_and_python_reach_the_console(capsys):
    Path("noisy_hook.py").write_text(
        "import warnings\nfrom mmengine.hooks import Hook\n"
        "class NoisyHook(Hook):\n"
        "    def before_test(self, runner):\n"
        "        runner.logger.info('routine')\n"
        "        runner.logger.warning('from the logger')\n"
        "        warnings.showwarning('from Python', UserWarning, 'hook.py', 1)\n"
    )
    with Path("tiny.py").open("a") as file:
        file.write("custom_imports = dict(imports=['noisy_hook'])\n")
        file.write("custom_hooks = [dict(type='noisy_hook.NoisyHook')]\n")
    evaluate()
    output = capsys.readouterr().out
    assert "from the logger" in output and "from Python" in output and "routine" not in output


def test_activation_checkpointing_trains_the_backbone():
    options = {"activation_checkpointing": ["backbone"], "optim_wrapper.optimizer.weight_decay": 0}
    options["freeze_first_stage"] = False
    after = load_checkpoint(train(epochs=1, load_from=WORK_DIR, cfg_options=options).checkpoint)
    before, name = (
        load_checkpoint(*WORK_DIR.glob("best_*")),
        "backbone.patch_embed.projection.weight",
    )
    assert not torch.equal(after["state_dict"][name], before["state_dict"][name])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("seed", seed) for seed in (-1, 2**31, 1.5)),
        *(("cfg_options", options) for options in (["a=1"], "a=1", {1: 2})),
        *((name, RunResult(WORK_DIR)) for name in ("load_from", "resume")),
    ],
)
def test_invalid_argument_is_named(name, value):
    with pytest.raises(ConfigError, match=f"^{name} must be"):
        train(**{name: value})


def test_checkpoint_must_be_a_path_and_device_may_be_a_torch_device():
    with pytest.raises(ConfigError, match=r"^checkpoint must be.*work_dir"):
        evaluate(RunResult(WORK_DIR))
    assert evaluate(device=torch.device("cpu")).metrics


def test_the_default_device_is_never_mps(monkeypatch):
    monkeypatch.setattr(distributed, "get_device", lambda: "mps")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert distributed.select_device(None) == "cpu"
    with pytest.raises(ConfigError, match="no CUDA GPU"):
        distributed.select_device("cuda")


def test_a_slurm_task_uses_a_gpu_that_it_can_see():
    assert [distributed.get_gpu_index("slurm", 3, count) for count in (1, 8)] == [0, 3]
    with pytest.raises(ConfigError, match="--nproc-per-node"):
        distributed.get_gpu_index("pytorch", 3, 2)


@pytest.mark.parametrize("classes", [None, ("green", "red"), ("blue",)])
def test_a_stock_dataset_that_would_drop_or_misname_classes_is_refused(classes):
    options = {"type": "CocoDataset", "metainfo": classes and dict(classes=classes)}
    options = {f"train_dataloader.dataset.{key}": value for key, value in options.items()}
    with pytest.raises(ConfigError, match=r"red, green.\n.*metainfo"):
        train(epochs=1, cfg_options=options)


@pytest.mark.parametrize("step", random.Random(0).sample(range(1, 9), 2))
def test_resuming_at_a_random_step_gives_the_same_config(step, monkeypatch):
    hooks = [FaultInjectionHook("raise_sigterm", step, rank=0)]
    with monkeypatch.context() as patch:
        patch.setattr(SwinRunner, "register_custom_hooks", lambda r, _: r.register_hook(*hooks))
        stopped = train(epochs=2, batch_size=None, accumulate=3, cfg_options=dict(custom_hooks=[]))
    assert stopped.signal_number == signal.SIGTERM
    expected = load_checkpoint(stopped.checkpoint)["meta"]["config"]
    resumed = swin_det.train("tiny.py", resume=True, verbose=False)
    assert load_checkpoint(resumed.checkpoint)["meta"]["config"] == expected
