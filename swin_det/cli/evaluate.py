"""`swin-det evaluate`: print COCO's metrics for a results file."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from swin_det.cli.dataset_args import add_format_argument
from swin_det.data.annotations import SPLIT_VERSION, SPLITS
from swin_det.data.dataset import COCO_MAX_DETS
from swin_det.data.discovery import find_evaluation_source
from swin_det.evaluation import evaluate_results
from swin_det.utils.formatting import escape_control_characters
from swin_det.visualization.tables import (
    build_class_table,
    build_summary_table,
    format_operating_point,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ground_truth = parser.add_mutually_exclusive_group(required=True)
    ground_truth.add_argument(
        "annotations", type=Path, nargs="?", metavar="ANNOTATIONS", help="a COCO file or a dataset"
    )
    ground_truth.add_argument("--data", type=Path, metavar="DIR", help="a dataset, as in train")
    parser.add_argument("results", type=Path, metavar="RESULTS", help="a COCO results file")
    parser.add_argument("--json", action="store_true", help="print unrounded metrics as JSON")
    parser.add_argument(
        "--max-detections",
        type=int,
        metavar="N",
        help="COCO's maxDets (default: 100, or more if an image has more instances)",
    )
    parser.add_argument(
        "--split", choices=SPLITS, default="val", help="a dataset's split (default: %(default)s)"
    )
    add_format_argument(parser)
    parser.add_argument(
        "--holdout", action="store_true", help="evaluate only the images that training held out"
    )
    parser.add_argument(
        "--split-version",
        type=int,
        choices=(1, 2),
        default=SPLIT_VERSION,
        help="1 for the holdout of a run whose config records no split_version",
    )
    parser.add_argument("--skip-bad", action="store_true", help="omit invalid annotations")


def run(arguments: argparse.Namespace) -> None:
    source = find_evaluation_source(
        arguments.annotations or arguments.data,
        split=arguments.split,
        format_name=arguments.format,
        holdout=arguments.holdout,
        split_version=arguments.split_version,
    )
    evaluation, notes = evaluate_results(
        source, arguments.results, max_dets=arguments.max_detections, skip_bad=arguments.skip_bad
    )
    for note in notes:
        print(escape_control_characters(f"note: {note}"), file=sys.stderr)
    if not arguments.json:
        Console().print(build_class_table(evaluation), "", build_summary_table(evaluation))
        if point := evaluation.operating_point:
            print(f"\nA score threshold of {format_operating_point(point)}.")
        return
    output: dict[str, Any] = {f"coco/{key}": ap for key, ap in evaluation.get_metrics().items()}
    if evaluation.max_dets != COCO_MAX_DETS:
        output["max_dets"] = evaluation.max_dets
    print(json.dumps(output, indent=2))
