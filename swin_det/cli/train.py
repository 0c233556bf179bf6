"""`swin-det train CONFIG`: train a detector."""

import argparse

from swin_det.cli.runs import add_run_arguments, call_api, parse_positive_int


def _parse_seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(
            f"expected a non-negative integer under 2**31, not {text!r}"
        )
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a path, or a shipped config's file name")
    parser.add_argument("--epochs", type=parse_positive_int, metavar="N", help="length of the run")
    parser.add_argument("--seed", type=_parse_seed, metavar="N", help="makes a CPU run repeatable")
    parser.add_argument(
        "--load-from",
        metavar="CHECKPOINT",
        help="start from this detector: a file, a work dir, or a name in `swin-det models`",
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="CHECKPOINT",
        help="continue a run, from the work dir's last checkpoint unless one is named",
    )
    parser.add_argument(
        "--amp", action=argparse.BooleanOptionalAction, help="train in the device's mixed precision"
    )
    parser.add_argument(
        "--accumulate",
        type=parse_positive_int,
        metavar="N",
        help="update the weights every N batches",
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        default=None,
        help="scale an explicit learning rate to the batch size too",
    )
    add_run_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    return call_api(
        "train",
        arguments,
        epochs=arguments.epochs,
        accumulate=arguments.accumulate,
        amp=arguments.amp,
        auto_scale_lr=arguments.auto_scale_lr,
        seed=arguments.seed,
        load_from=arguments.load_from,
        resume=True if arguments.resume == "auto" else arguments.resume,  # mmdet's spelling.
    )
