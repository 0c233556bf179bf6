"""`Detector` latency and `predict` throughput against stock MMDetection, from image files.

Stock is mmdet's `inference_detector` on a model of stock modules with the same weights. Both sides
decode each file, encode every mask as RLE, and keep box geometry in float32 under autocast.
"""

import argparse
import itertools
import json
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import swin_det
from swin_det.cli.heap import disable_heap_trimming
from swin_det.data.images import IMAGE_SUFFIXES, read_image

from . import flags
from .detector import write_weights
from .harness import Bench, describe_machine, process_bytes, timed
from .stock import build_stock_config

SWIN_DET, STOCK = "swin-det", "stock"
MAX_IMAGES = 16
# On a GPU, swin-det processes this many times more files, so that its start-up cost is amortized.
GPU_THROUGHPUT_FACTOR = 16

# A step processes some files, and returns the scores of the detections in the last one.
Step = Callable[[], np.ndarray]


@dataclass(frozen=True)
class Setup:
    """The model and the inputs that all contenders share."""

    checkpoint: Path
    config: str | None
    image_size: int | None
    device: str
    precision: str
    images: tuple[Path, ...]
    images_per_repeat: int
    onnx_paths: tuple[Path, ...]
    temporary_directory: Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    images = Path(os.environ.get("SWIN_DET_TEST_DATA", "data"), "tiny_coco", "val2017")
    parser.add_argument("--checkpoint", type=Path, help="default: Mask R-CNN with random weights")
    parser.add_argument("--config", help="for a checkpoint made elsewhere")
    parser.add_argument("--image-size", type=int, help="default: the checkpoint's")
    parser.add_argument("--images", type=Path, default=images, help="a directory of images")
    parser.add_argument("--onnx", type=Path, nargs="+", default=[], help="also time these files")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=["latency", "throughput"])
    flags.add_device(parser)
    parser.add_argument("--precision", help="default: bfloat16 on cuda, float32 on cpu")
    parser.add_argument("--count", type=int, help="images per repeat (default: 2, on cuda all)")
    flags.add_repeats(parser, 3)
    parser.add_argument("--stream", type=int, default=1000, help="images in the stream case")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    files = sorted(p for p in arguments.images.glob("*") if p.suffix.lower() in IMAGE_SUFFIXES)
    if not files:
        raise SystemExit(f"There are no images in {arguments.images}: set --images.")
    files, is_cuda = files[:MAX_IMAGES], arguments.device == "cuda"
    with tempfile.TemporaryDirectory() as directory, Bench() as bench:
        setup = Setup(
            checkpoint=arguments.checkpoint or Path(directory, "random.pth"),
            config=arguments.config or (None if arguments.checkpoint else "mask_rcnn_swin_t.py"),
            image_size=arguments.image_size,
            device=arguments.device,
            precision=arguments.precision or ("bfloat16" if is_cuda else "float32"),
            images=tuple(files),
            images_per_repeat=arguments.count or (len(files) if is_cuda else 2),
            onnx_paths=tuple(arguments.onnx),
            temporary_directory=Path(directory),
        )
        with ThreadPoolExecutor(1) as executor:  # The two processes start in parallel.
            executor.submit(bench.call, STOCK, _import_mmdet)
            if arguments.checkpoint is None:
                bench.call(SWIN_DET, write_weights, setup.config, setup.checkpoint)
        cases = {name: CASES[name](bench, setup, arguments) for name in arguments.cases}
    return dict(
        machine=describe_machine(setup.device),
        checkpoint=arguments.checkpoint and str(arguments.checkpoint),
        config=setup.config,
        image_size=setup.image_size,
        precision=setup.precision,
        cases=cases,
    )


def measure_latency(bench: Bench, setup: Setup, arguments: argparse.Namespace) -> dict[str, Any]:
    """Time one call for each image, with nothing overlapped."""
    contenders = {SWIN_DET: _build_detector_step, STOCK: _build_stock_step}
    for path in setup.onnx_paths:
        if not path.exists():
            bench.call(path.name, _export_model, path, setup)
        contenders[path.name] = partial(_build_onnx_step, path)
    steps = {name: partial(build_step, setup) for name, build_step in contenders.items()}
    counts = dict.fromkeys(steps, setup.images_per_repeat)
    return _compare(bench, setup, "latency", steps, counts, arguments.repeats)


def measure_throughput(bench: Bench, setup: Setup, arguments: argparse.Namespace) -> dict[str, Any]:
    """Time a directory of images into a COCO results file, without drawings."""
    files = list(itertools.islice(itertools.cycle(setup.images), 2 * setup.images_per_repeat))
    factor = GPU_THROUGHPUT_FACTOR if setup.device == "cuda" else 1
    directory = _link_images(files * factor, setup.temporary_directory / "throughput")
    steps = {
        SWIN_DET: partial(_build_predict_step, setup, directory),
        STOCK: partial(_build_stock_predict_step, setup, files),
    }
    counts = {SWIN_DET: len(files) * factor, STOCK: len(files)}
    return _compare(bench, setup, "throughput", steps, counts, min(arguments.repeats, 2), False)


def measure_large_image(_: Bench, setup: Setup, __: argparse.Namespace) -> dict[str, Any]:
    """Time `predict` with drawing on one 32-megapixel image."""
    path = setup.temporary_directory / "large.jpg"
    Image.fromarray(read_image(setup.images[0])).resize((8000, 4000)).save(path)
    with Bench() as bench:  # A new process, so that the peak memory is this case's.
        metrics = bench.call(SWIN_DET, _profile_predict, setup, path, 0.0)
    print(
        f"8000×4000, {metrics['detections']} detections, predicted and drawn: "
        f"{metrics['seconds']:.1f} s, peak {metrics['peak_bytes'] / 1e6:.0f} MB"
    )
    return metrics


def measure_stream(_: Bench, setup: Setup, arguments: argparse.Namespace) -> dict[str, Any]:
    """Track the resident memory of `predict` with drawing over many images."""
    files = list(itertools.islice(itertools.cycle(setup.images), arguments.stream))
    directory = _link_images(files, setup.temporary_directory / "stream")
    with Bench() as bench:
        metrics = bench.call(SWIN_DET, _profile_predict, setup, directory, None)
    print(f"{arguments.stream} images predicted and drawn in {metrics['seconds']:.0f} s")
    print("MB after each tenth:", *(f"{size / 1e6:.0f}" for size in metrics["resident_bytes"]))
    return metrics


def _compare(
    bench: Bench,
    setup: Setup,
    title: str,
    steps: dict[str, Callable[[], Any]],
    image_counts: dict[str, int],
    repeats: int,
    check_scores: bool = True,
) -> dict[str, Any]:
    check = partial(_check_scores, setup.precision) if check_scores else None
    measurements = bench.compare(steps, repeats, check)
    seconds = {name: np.divide(m.samples, image_counts[name]) for name, m in measurements.items()}
    print(f"{title:14}{'ms/image':>9}{'images/s':>9}{'speedup':>9}{'peak MB':>9}")
    rows = {}
    for name, measurement in measurements.items():
        # Repeats can have different images, so the ratio is taken for each repeat.
        speedup = float(np.median(seconds[STOCK] / seconds[name]))
        median, peak = float(np.median(seconds[name])), measurement.peak_bytes
        print(f"{name:14}{median * 1e3:9.1f}{1 / median:9.2f}{speedup:8.2f}×{peak / 1e6:9.0f}")
        rows[name] = dict(
            seconds_per_image=median,
            images_per_second=1 / median,
            speed_over_stock=speedup,
            peak_bytes=peak,
            samples=seconds[name].tolist(),
        )
    return rows


def _check_scores(precision: str, scores: dict[str, np.ndarray]) -> None:
    tolerance = 0.02 if precision == "float32" else 0.1
    for name, values in scores.items():
        print(f"{name}: {len(values)} detections, whose scores sum to {values.sum():.5f}")
        if not np.isclose(values.sum(), scores[STOCK].sum(), rtol=tolerance):
            raise SystemExit(f"{name} and stock give different results: not timed.")


def _link_images(files: list[Path], directory: Path) -> Path:
    directory.mkdir()
    for index, path in enumerate(files):
        (directory / f"{index:06}{path.suffix}").symlink_to(path.resolve())
    return directory


def _import_mmdet() -> None:
    import mmdet.apis  # noqa: F401


@cache
def _load_detector(setup: Setup) -> Any:
    detector = swin_det.Detector(
        setup.checkpoint,
        setup.config,
        device=setup.device,
        precision=setup.precision,
        image_size=setup.image_size,
        tile_size=0,  # Stock predicts every image whole.
        cuda_graphs=True,
    )
    detector.predictor.grows_limits = False  # Stock keeps the config's limits.
    return detector


@cache
def _load_stock(setup: Setup) -> Callable[[Path], dict[str, Any]]:
    """Return a function from an image file to stock's boxes, scores, labels and RLE masks."""
    from mmcv.transforms import Compose
    from mmdet.apis import inference_detector
    from mmdet.registry import MODELS
    from mmdet.structures.mask import encode_mask_results
    from mmengine import Config, init_default_scope
    from mmengine.model import revert_sync_batchnorm

    from swin_det.openmmlab.autocast import keep_geometry_in_float32
    from swin_det.openmmlab.config.stored import find_test_dataset
    from swin_det.openmmlab.restore import restore_detector

    init_default_scope("mmdet")
    restored = restore_detector(setup.checkpoint, setup.config, image_size=setup.image_size)
    transforms = find_test_dataset(restored.config)["pipeline"][1:]
    transforms = [node for node in transforms if "LoadAnnotations" not in node["type"]]
    pipeline = Compose([dict(type="LoadImageFromFile"), *transforms])
    config = Config(dict(model=build_stock_config(restored.config["model"])))
    model = revert_sync_batchnorm(MODELS.build(config.model))
    model.load_state_dict(restored.model.state_dict())
    keep_geometry_in_float32(model)
    model.cfg = config
    model.to(setup.device).eval()
    dtype, is_mixed = getattr(torch, setup.precision), setup.precision != "float32"

    def detect(path: Path) -> dict[str, Any]:
        with torch.autocast(setup.device, dtype if is_mixed else None, enabled=is_mixed):
            instances = inference_detector(model, str(path), pipeline).pred_instances.cpu()
        result = {key: instances[key].tolist() for key in ("bboxes", "scores", "labels")}
        if "masks" in instances:
            result["masks"] = encode_mask_results(instances.masks.numpy())
        return result

    return detect


def _build_step(setup: Setup, detect: Callable[[Path], Any]) -> Step:
    files = itertools.cycle(setup.images)
    return lambda: np.asarray([*map(detect, itertools.islice(files, setup.images_per_repeat))][-1])


def _build_detector_step(setup: Setup) -> Step:
    detector = _load_detector(setup)
    return _build_step(setup, lambda path: detector(path).scores)


def _build_stock_step(setup: Setup) -> Step:
    detect = _load_stock(setup)
    return _build_step(setup, lambda path: detect(path)["scores"])


def _build_predict_step(setup: Setup, directory: Path) -> Callable[[], Any]:
    from swin_det.apis.predict import predict

    disable_heap_trimming()  # As `swin-det predict` does.
    output_directory = setup.temporary_directory / "predictions"
    return partial(predict, _load_detector(setup), directory, output_directory, draw=False)


def _build_stock_predict_step(setup: Setup, files: list[Path]) -> Callable[[], Any]:
    detect, path = _load_stock(setup), setup.temporary_directory / "stock.json"
    return lambda: path.write_text(json.dumps([*map(detect, files)], default=bytes.decode))


def _export_model(path: Path, setup: Setup) -> None:
    from swin_det.apis.export import export_detector

    detector = _load_detector(replace(setup, device="cpu", precision="float32"))
    print(export_detector(detector, path))


def _build_onnx_step(model_path: Path, setup: Setup) -> Step:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its idle threads spin while the next contender is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    return _build_step(setup, lambda path: session.run(None, {"image": read_image(path)})[1])


def _profile_predict(setup: Setup, inputs: Path, score_threshold: float | None) -> dict[str, Any]:
    """Run `predict` as the command does. Memory is the whole process's, including loading."""
    from swin_det.apis.predict import predict

    disable_heap_trimming()
    detector, summaries, sizes = _load_detector(setup), [], []
    detector.score_threshold = score_threshold
    run_predict = partial(
        predict,
        detector,
        inputs,
        setup.temporary_directory / f"{inputs.stem}_predictions",
        on_progress=lambda *_: sizes.append(process_bytes()),
    )
    seconds = timed(lambda: summaries.append(run_predict()))
    stride = max(1, len(sizes) // 10)
    return dict(
        seconds=seconds,
        detections=summaries[0].detection_count,
        peak_bytes=process_bytes("VmHWM"),
        resident_bytes=sizes[stride - 1 :: stride],
    )


CASES = {
    "latency": measure_latency,
    "throughput": measure_throughput,
    "large": measure_large_image,
    "stream": measure_stream,
}
