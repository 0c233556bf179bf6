"""What the `train` and `test` commands share: flags, process setup and the printed result."""

import argparse
import gc
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swin_det.cli.dataset_args import add_dataset_arguments, parse_dataset_options
from swin_det.cli.heap import disable_heap_trimming

if TYPE_CHECKING:
    from swin_det.openmmlab.training.outputs import RunResult
    from swin_det.utils.logging import ConsoleHandler

MAX_CLASS_ROWS = 20  # The report has all of them.


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _parse_assignment(text: str) -> tuple[str, Any]:
    from swin_det.openmmlab.config.load import parse_option_value

    if "=" not in text or any(text.count(a) != text.count(b) for a, b in ("()", "[]")):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE with matching brackets, not {text!r}")
    key, _, value = text.partition("=")
    return key, parse_option_value(value)


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of both commands."""
    parser.add_argument("--data", type=Path, metavar="DIR", help="a dataset directory")
    parser.add_argument(
        "--batch-size", type=parse_positive_int, metavar="N", help="images on each device"
    )
    parser.add_argument(
        "--image-size",
        type=parse_positive_int,
        metavar="LONG_SIDE",
        help="resize images to this long side, in pixels",
    )
    parser.add_argument(
        "--work-dir", type=Path, metavar="DIR", help="output directory (default: work_dirs/CONFIG)"
    )
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        type=_parse_assignment,
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override the config, as in model.backbone.with_cp=True",
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU, else cpu"
    )
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        help="what started the ranks (torchrun is detected)",
    )
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)
    add_dataset_arguments(parser)


def call_api(name: str, arguments: argparse.Namespace, **keywords: Any) -> int:
    """Call `swin_det.train` or `swin_det.test`, print its result, and return the exit status."""
    disable_heap_trimming()
    if arguments.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(arguments.local_rank))
    # Imports create many objects and no garbage, so collecting them, now or later, only costs time.
    gc.disable()
    from swin_det.utils.logging import log_to_console

    with log_to_console() as handler:
        try:
            function: Callable[..., RunResult] = getattr(
                importlib.import_module(f"swin_det.apis.{name}"), name
            )
        finally:
            gc.freeze()
            gc.enable()
        result = function(
            arguments.config,
            data=parse_dataset_options(arguments),
            work_dir=arguments.work_dir,
            batch_size=arguments.batch_size,
            image_size=arguments.image_size,
            cfg_options=dict(arguments.cfg_options),
            device=arguments.device,
            launcher=arguments.launcher,
            **keywords,
        )
        if result.signal_number:
            return 128 + result.signal_number
        if result.rank == 0:
            _print_result(result, handler, keywords.get("show_dir"))
    return 0


def _print_result(result: "RunResult", handler: "ConsoleHandler", show_dir: Path | None) -> None:
    from swin_det.openmmlab.training.outputs import format_fields, format_result_paths
    from swin_det.openmmlab.training.progress import format_headline_metrics
    from swin_det.visualization.tables import build_class_table, build_summary_table

    if result.evaluation:
        tables = [build_class_table(result.evaluation), build_summary_table(result.evaluation)]
        for table in tables:
            if table.row_count <= MAX_CLASS_ROWS:
                handler.console.print()
                handler.console.print(table, soft_wrap=False)
    scores = format_headline_metrics(result.metrics)
    scores = scores or ", ".join(f"{key} {value:.3f}" for key, value in result.metrics.items())
    fields = {"Scores": scores, **format_result_paths(result), "Drawings": str(show_dir or "")}
    handler.print(format_fields({label: text for label, text in fields.items() if text}))
