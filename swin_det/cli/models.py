"""`swin-det models`: list the detectors whose names are accepted in place of a checkpoint."""

import argparse

from swin_det.model_zoo import DETECTOR_ALIASES, DETECTORS, ZooDetector

_HEADER = ("name", "config", "box AP", "mask AP", "publisher", "license")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--urls", action="store_true", help="print each name with its file's URL")


def run(arguments: argparse.Namespace) -> None:
    if arguments.urls:
        _print_table([(detector.name, detector.url) for detector in DETECTORS.values()])
        return
    _print_table([_HEADER, *map(_format_row, DETECTORS.values())])
    print("\nAP is on COCO val2017, as published. Try: swin-det predict coco IMAGE --out results")


def _format_row(detector: ZooDetector) -> tuple[str, ...]:
    aliases = [alias for alias, name in DETECTOR_ALIASES.items() if name == detector.name]
    names = ", ".join([*aliases, detector.name])
    scores = (f"{detector.box_ap:.1f}", f"{detector.mask_ap:.1f}")
    return (names, detector.config, *scores, detector.publisher, detector.license)


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
