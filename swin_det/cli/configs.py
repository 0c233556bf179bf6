"""`swin-det configs`: list the shipped configs, or print one with its bases merged in."""

import argparse
from pathlib import Path

from swin_det.model_zoo import CONFIG_DIR, list_config_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs="?", metavar="CONFIG", help="a path, or a shipped config's file name"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.config is not None:
        from swin_det.openmmlab.config.load import load_config  # Listing needs no mmengine.

        print(load_config(arguments.config).pretty_text)
        return
    names = list_config_names()
    for name in names:
        print(f"{name:<{max(map(len, names))}}  {_read_summary(CONFIG_DIR / name)}")


def _read_summary(config: Path) -> str:
    """Return the comment on a config's first line."""
    return config.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
