"""The `swin-det` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from swin_det.errors import SwinDetError
from swin_det.openmmlab.compat.versions import translate_import_errors

COMMANDS = {
    "train": "train a detector",
    "test": "score a checkpoint on a dataset",
    "check": "summarize a dataset and list its problems",
    "convert": "write a dataset as a COCO file",
    "predict": "detect objects in images",
    "evaluate": "score a COCO results file",
    "export": "write a detector as an ONNX file",
    "models": "list the pretrained detectors",
    "configs": "list the shipped configs, or print one resolved",
    "env": "print versions, devices and ops, for bug reports",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Class and file names may hold characters that the output's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with translate_import_errors():
            arguments = _parse_arguments(list(sys.argv[1:] if argv is None else argv))
            status = arguments.run(arguments) or 0
        sys.stdout.flush()
        return status
    except SwinDetError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. The flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="swin-det")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported.
        if argv[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
            # An unknown flag is then shown beside this command's flags.
            return subparser.parse_args(argv[1:])
    return parser.parse_args(argv)
