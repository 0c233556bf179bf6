"""`swin-det export`: write a detector as one ONNX file."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from swin_det.cli.predict import add_detector_arguments
from swin_det.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_detector_arguments(parser)
    parser.add_argument("out", type=Path, metavar="OUT.onnx")
    parser.add_argument(
        "--backbone-only", action="store_true", help="export only the backbone's feature maps"
    )
    parser.add_argument("--precision", choices=("float32", "float16", "int8"), default="float32")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="for float16 and int8: a dataset to calibrate on and to measure the change in AP",
    )
    parser.add_argument(
        "--no-cpu-rewrites",
        action="store_true",
        help="keep the Conv and RoiAlign operators, for a GPU or another runtime",
    )
    parser.add_argument(
        "--check-on",
        nargs="+",
        default=[],
        type=Path,
        metavar="IMAGE",
        help="also compare the file with PyTorch on these images",
    )


def _list_detector_flags(arguments: argparse.Namespace) -> list[str]:
    """Return the given flags that apply only to a whole detector."""
    defaults: dict[str, object] = dict(precision="float32", no_cpu_rewrites=False, check_on=[])
    defaults |= dict.fromkeys(("data", "max_detections"))
    names = (name for name, default in defaults.items() if getattr(arguments, name) != default)
    return [f"--{name.replace('_', '-')}" for name in names]


def run(arguments: argparse.Namespace) -> None:
    if arguments.out.suffix != ".onnx" or arguments.out.is_dir():
        raise ConfigError(f"The output must be a file that ends in .onnx, not {arguments.out}.")
    if arguments.backbone_only and (flags := _list_detector_flags(arguments)):
        raise ConfigError(
            f"--backbone-only exports feature maps in float32. Omit {', '.join(flags)}."
        )
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise ConfigError(f"export needs {', '.join(missing)}: pip install 'swin-det[onnx]'")

    from swin_det.apis.detector import Detector
    from swin_det.apis.export import export_backbone, export_detector
    from swin_det.openmmlab.limits import get_test_config

    detector = Detector(
        arguments.checkpoint,
        arguments.config,
        score_threshold=arguments.score_threshold,
        device="cpu",
        image_size=arguments.image_size,
        max_detections=arguments.max_detections,
    )
    path, overwrite = arguments.out, arguments.overwrite
    print("Exporting, which takes a minute or two...", flush=True)
    if arguments.backbone_only:
        report = export_backbone(detector, path, overwrite=overwrite)
        print(f"Wrote {path}. In ONNX Runtime, {report}.")
        return
    report = export_detector(
        detector,
        path,
        arguments.check_on,
        precision=arguments.precision,
        data=arguments.data,
        optimize_for_cpu=not arguments.no_cpu_rewrites,
        overwrite=overwrite,
    )
    print(f"Wrote {path}. In ONNX Runtime, {report}.")
    limit = get_test_config(detector.model)["max_per_img"]
    print(f"It returns at most {limit:,} detections for an image; --max-detections sets that.")
    if size := detector.tile_size:
        print(f"The model was trained on crops: pass it tiles of {size}×{size} pixels.")
