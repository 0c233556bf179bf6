"""`swin-det test CONFIG CHECKPOINT`: evaluate a checkpoint on a dataset."""

import argparse
from pathlib import Path

from swin_det.cli.runs import add_run_arguments, call_api


def _parse_split(text: str) -> str:
    return "val" if text == "valid" else text


def _parse_pickle_path(text: str) -> Path:
    if not text.endswith((".pkl", ".pickle")):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .pkl, not {text!r}")
    return Path(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a path, or a shipped config's file name")
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a file, a work dir for its best checkpoint, or a name in `swin-det models`",
    )
    parser.add_argument(
        "--split",
        type=_parse_split,
        choices=["train", "val", "test"],
        help="default: val, unless the config has its own test data",
    )
    parser.add_argument("--show-dir", type=Path, metavar="DIR", help="draw the detections there")
    parser.add_argument("--show", action="store_true", help="show the detections in a window")
    parser.add_argument(
        "--wait-time", type=float, default=2, metavar="SECONDS", help="for each image of --show"
    )
    parser.add_argument(
        "--out",
        type=_parse_pickle_path,
        metavar="FILE.pkl",
        help="dump predictions for mmdet's tools",
    )
    parser.add_argument("--tta", action="store_true", help="also test each image flipped")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace outputs computed from other inputs"
    )
    add_run_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    return call_api(
        "test",
        arguments,
        checkpoint=arguments.checkpoint,
        split=arguments.split,
        tta=arguments.tta,
        show_dir=arguments.show_dir,
        show=arguments.show,
        wait_time=arguments.wait_time,
        out=arguments.out,
        overwrite=arguments.overwrite,
    )
