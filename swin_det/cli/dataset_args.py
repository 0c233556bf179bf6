"""The dataset flags that `train`, `test`, `check` and `convert` share."""

import argparse
import dataclasses
from pathlib import Path

from swin_det.data import DatasetOptions
from swin_det.data.annotations import SPLITS
from swin_det.data.formats import FORMATS


def add_dataset_arguments(parser: argparse.ArgumentParser) -> None:
    """Add every dataset flag except the directory, which each command stores as `data`."""
    group = parser.add_argument_group("datasets with an unusual layout, or with problems")
    for split in SPLITS:
        group.add_argument(
            f"--{split}-annotations", type=Path, metavar="FILE", help=f"the {split} annotations"
        )
        group.add_argument(
            f"--{split}-images", type=Path, metavar="DIR", help=f"the {split} image directory"
        )
    group.add_argument("--images", type=Path, metavar="DIR", help="every split's image directory")
    add_format_argument(group)
    group.add_argument(
        "--skip-bad",
        action="store_true",
        help="omit missing or unreadable images and invalid annotations",
    )


def add_format_argument(parser: argparse._ActionsContainer) -> None:
    """Add `--format`."""
    parser.add_argument(
        "--format", choices=FORMATS, help="the annotation format, if a directory has several"
    )


def parse_dataset_options(arguments: argparse.Namespace) -> DatasetOptions:
    """Return the dataset flags as typed options."""
    names = (field.name for field in dataclasses.fields(DatasetOptions))
    return DatasetOptions(**{name: getattr(arguments, name) for name in names})
