"""Time swin-det beside its peers. `docs/performance.md` has the method and the figures."""

import argparse
import importlib
import json
import sys
from pathlib import Path

from swin_det.errors import SwinDetError

SUITES = {
    "backbone": "the backbone beside mmdet, timm, torchvision and transformers",
    "growth": "the backbone's cost at ten times the pixels, and its memory over many sizes",
    "attention": "window attention alone, its copies included, beside the peers'",
    "detector": "whole Mask R-CNN steps beside stock mmdet",
    "training": "the whole training command beside mmdet's, on COCO's mixed sizes",
    "inference": "images per second through Detector and the exported file",
    "tiling": "a mosaic through Detector, and through SAHI on stock mmdet",
    "data": "reading and scoring datasets",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="SUITE")
    argv = sys.argv[1:]
    if not argv or argv[0] not in (*SUITES, "-h", "--help"):
        argv.insert(0, "backbone")
    for name, summary in SUITES.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        # Only the chosen suite is imported: the backbone's needs no OpenMMLab.
        if argv[0] == name:
            suite = importlib.import_module(f"benchmarks.{name}")
            suite.add_arguments(subparser)
            default = Path("work_dirs", "benchmarks", f"{name}.json")
            subparser.add_argument("--json", type=Path, default=default, help="the output file")
            subparser.set_defaults(run=suite.run)
    arguments = parser.parse_args(argv)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    try:
        results = arguments.run(arguments)
    except SwinDetError as error:
        sys.exit(str(error))
    arguments.json.write_text(json.dumps(results, indent=1))
    print(f"Results are in {arguments.json}")


if __name__ == "__main__":
    main()
