"""How the backbone's cost grows: with ten times the pixels, and over many image sizes."""

import argparse
import random
from functools import partial
from typing import Any

import torch

from swin_det import SwinBackbone

from . import flags, steps
from .cases import parse_cases
from .harness import Bench, describe_machine, process_bytes

_SIZES = ("640x640", "2024x2024")  # The second has ten times the pixels.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", type=int, default=1000, help="how many, all different")
    parser.add_argument("--longest", type=int, default=256, help="the longest side")
    flags.add_repeats(parser, 3)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "machine": describe_machine(),
        "tenfold_pixels": {
            mode: _measure_tenfold_growth(mode, arguments.repeats) for mode in ("infer", "train")
        },
        "resident_bytes": _measure_resident_bytes(arguments),
    }


def _measure_tenfold_growth(mode: str, repeats: int) -> dict[str, float]:
    """The larger image's time and peak memory, as multiples of the smaller one's."""
    cases = [case for size in _SIZES for case in parse_cases(f"swin_t:1x{size}:{mode}")]
    contenders = {
        c.name: partial(steps.make_step, steps.Entry("ours", {}), c, "cpu") for c in cases
    }
    with Bench() as bench:
        small, large = bench.compare(contenders, repeats).values()
    time = large.seconds / small.seconds
    memory = (large.peak_bytes - large.idle_bytes) / (small.peak_bytes - small.idle_bytes)
    print(f"{mode}: ten times the pixels takes {time:.1f}× the time and {memory:.1f}× the memory")
    return {"time": time, "memory": memory}


def _measure_resident_bytes(arguments: argparse.Namespace) -> dict[int, int]:
    sides = range(arguments.longest // 4, arguments.longest + 1)
    sizes = random.Random(0).sample([(h, w) for h in sides for w in sides], arguments.sizes)
    model, resident = SwinBackbone().eval(), {}
    for count, size in enumerate(sizes, 1):
        with torch.inference_mode():
            model(torch.randn(1, 3, *size))
        if count % max(1, len(sizes) // 10) == 0:
            resident[count] = process_bytes()
            print(f"{count:6} sizes {resident[count] / 1e6:8.0f} MB", flush=True)
    return resident
