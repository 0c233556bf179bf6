"""`swin-det convert`: write any readable dataset as a COCO file."""

import argparse
import sys
from pathlib import Path

from swin_det.cli.dataset_args import add_dataset_arguments, parse_dataset_options
from swin_det.data.annotations import SPLITS
from swin_det.data.conversion import convert_dataset
from swin_det.utils.formatting import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DIR", help="a dataset in any supported format")
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="the COCO JSON file to write")
    parser.add_argument("--split", choices=SPLITS, help="write only this split (default: all)")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing OUTPUT")
    add_dataset_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    result = convert_dataset(
        parse_dataset_options(arguments),
        arguments.output,
        split=arguments.split,
        overwrite=arguments.overwrite,
    )
    for problem in result.problems:
        print(escape_control_characters(f"warning: {problem.text}"), file=sys.stderr)
    counts = ", ".join(f"{count:,} {split}" for split, count in result.image_counts.items())
    print(f"Wrote {arguments.output}: {counts} images, {result.instance_count:,} instances.")
    print(escape_control_characters(f"File names are relative to {result.image_root}."))
    if len(result.image_counts) > 1:
        print("The file merges the splits. To keep them apart, convert each with --split.")
