"""`swin-det check`: print a dataset's statistics and problems."""

import argparse
import json
import sys
from pathlib import Path

from rich.console import Console

from swin_det.cli.dataset_args import add_dataset_arguments, parse_dataset_options
from swin_det.data import Dataset
from swin_det.data.check import check_dataset, summarize_dataset
from swin_det.data.validation import SKIP_ADVICE
from swin_det.errors import DatasetError
from swin_det.utils.formatting import escape_control_characters
from swin_det.visualization.renderer import write_contact_sheet
from swin_det.visualization.tables import build_dataset_tables

_MAX_SUBJECTS = 20
_DEFAULT_SHEET = Path("work_dirs", "contact_sheet.jpg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", metavar="DIR", help="a dataset, or one annotation file")
    parser.add_argument("--json", action="store_true", help="print JSON, with complete name lists")
    parser.add_argument(
        "--sheet",
        type=Path,
        metavar="FILE",
        help=f"the contact sheet (without --json: {_DEFAULT_SHEET})",
    )
    parser.add_argument(
        "--image-size",
        type=int,
        default=1333,
        metavar="LONG_SIDE",
        help="the size at which to look for objects that become too small (default: %(default)s)",
    )
    parser.add_argument(
        "--quick", action="store_true", help="in a large dataset, decode only suspect images"
    )
    add_dataset_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    options = parse_dataset_options(arguments)
    dataset = check_dataset(options, arguments.image_size, thorough=not arguments.quick)
    if arguments.json:
        print(json.dumps(summarize_dataset(dataset), indent=2))
    else:
        _print_summary(dataset)
    if (arguments.sheet or not arguments.json) and any(map(len, dataset.splits.values())):
        write_contact_sheet(dataset, arguments.sheet or _DEFAULT_SHEET)
        if not arguments.json:
            print(f"Contact sheet: {arguments.sheet or _DEFAULT_SHEET}")
    if errors := [problem for problem in dataset.problems if problem.stops_run(dataset.skip_bad)]:
        sys.stdout.flush()  # The error comes last if both streams go to one file.
        count = "1 problem" if len(errors) == 1 else f"{len(errors)} problems"
        advice = "" if any(error.fatal for error in errors) else f" Fix them, or {SKIP_ADVICE}."
        raise DatasetError(f"{count} would stop a run.{advice}")
    return 0


def _print_summary(dataset: Dataset) -> None:
    for name, split in dataset.splits.items():
        line = f"{name}: {split.source.annotations}, images in {split.source.images}"
        print(escape_control_characters(line))
    split_table, class_table = build_dataset_tables(dataset)
    Console().print("", split_table, "", class_table, "")
    for note in dataset.notes:
        print(escape_control_characters(note))
    for problem in dataset.problems:
        severity = "skipped" if problem.blocking else "warning"
        if problem.stops_run(dataset.skip_bad):
            severity = "problem"
        print(escape_control_characters(f"{severity}: {problem.describe(_MAX_SUBJECTS)}"))
    if not dataset.problems:
        print("No problems found.")
