"""`swin-det predict`: detect objects in files and directories."""

import argparse
import sys
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from swin_det.cli.heap import disable_heap_trimming
from swin_det.utils.formatting import escape_control_characters, format_list

_MAX_LISTED_CLASSES = 12


def add_detector_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `predict` and `export` share."""
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a file, a URL, a work dir, or a name in `swin-det models`",
    )
    parser.add_argument("--config", help="for a checkpoint made elsewhere or with custom modules")
    parser.add_argument(
        "--score-threshold",
        type=float,
        metavar="SCORE",
        help="keep detections that score higher (default: the model's score_thr)",
    )
    parser.add_argument(
        "--image-size", type=int, metavar="LONG_SIDE", help="default: the checkpoint's"
    )
    parser.add_argument(
        "--max-detections",
        type=int,
        metavar="N",
        help="a fixed limit for each image (default: none in predict, the model's in export)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace outputs that came from other inputs"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_detector_arguments(parser)
    parser.add_argument("inputs", nargs="+", type=Path, metavar="FILE_OR_DIR")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument("--no-draw", action="store_true", help="do not write drawn/")
    parser.add_argument(
        "--write",
        action="append",
        default=[],
        choices=("csv", "yolo", "yolo-seg"),
        help="also write the drawn detections in this format; it can be repeated",
    )
    parser.add_argument(
        "--annotations", type=Path, metavar="FILE", help="use this COCO file's ids in the results"
    )
    parser.add_argument(
        "--tile-size",
        type=_parse_tile_size,
        metavar="PIXELS|off",
        help="predict in tiles of this side (default: for large, wide scenes)",
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="images or tiles in a pass")
    parser.add_argument("--device", help="default: CUDA if it is available, else the CPU")
    parser.add_argument("--precision", default="float32", help="float32, bfloat16 or float16")
    parser.add_argument("--cuda-graphs", action="store_true", help="replay the model on a GPU")


def _parse_tile_size(text: str) -> int:
    if text != "off" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of pixels nor 'off'")
    return 0 if text == "off" else int(text)


def run(arguments: argparse.Namespace) -> int:
    from swin_det.apis.detector import Detector
    from swin_det.apis.predict import predict

    disable_heap_trimming()
    detector = Detector(
        arguments.checkpoint,
        arguments.config,
        score_threshold=arguments.score_threshold,
        device=arguments.device,
        precision=arguments.precision,
        image_size=arguments.image_size,
        tile_size=arguments.tile_size,
        max_detections=arguments.max_detections,
        batch_size=arguments.batch_size,
        cuda_graphs=arguments.cuda_graphs,
    )
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Predicting", total=None)
        summary = predict(
            detector,
            arguments.inputs,
            arguments.out,
            draw=not arguments.no_draw,
            formats=arguments.write,
            annotations=arguments.annotations,
            overwrite=arguments.overwrite,
            on_progress=lambda count, total: progress.update(task, completed=count, total=total),
        )
    threshold, class_counts = detector.draw_threshold, summary.class_counts
    origin = " (the best F1 in validation)" if threshold == detector.best_threshold else ""
    noun = "image" if summary.image_count == 1 else "images"
    counts = [f"{count:,} {name}" for name, count in class_counts.most_common()]
    print(
        f"{class_counts.total():,} objects in {summary.image_count:,} {noun} score at least "
        f"{threshold}{origin}{': ' if counts else '.'}"
        + escape_control_characters(format_list(counts, _MAX_LISTED_CLASSES))
    )
    print(f"Results, with all {summary.detection_count:,} detections: {summary.results_path}")
    if summary.drawings_directory:
        print(f"Drawings: {summary.drawings_directory}")
    for path in summary.other_outputs:
        print(f"Labels: {path}")
    for level, messages in (("note", summary.notes), ("error", summary.errors)):
        for message in messages:
            print(f"{level}: {escape_control_characters(message)}", file=sys.stderr)
    return 1 if summary.errors else 0
