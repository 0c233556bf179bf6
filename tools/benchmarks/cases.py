"""The inputs and models that the backbone is timed on."""

import argparse
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from swin_det.model_zoo import get_architecture

STREAM_LENGTH = 4

_PATTERN = re.compile(
    r"(?P<arch>swin(?:v2)?_[tsbl])(?::w(?P<window>\d+))?"
    r":(?:(?P<batch>\d+)x(?P<height>\d+)x(?P<width>\d+)|stream)"
    r":(?P<mode>infer|train)(?::(?P<precision>bfloat16|float16))?"
)


def _both_modes(*inputs: str, precision: str = "") -> list[str]:
    return [f"{text}:{mode}{precision}" for text in inputs for mode in ("infer", "train")]


SETS = {
    "headline": _both_modes("swin_t:1x800x1344"),
    "sizes": _both_modes(
        *(f"swin_t:{size}" for size in ("1x224x224", "32x224x224", "1x512x512", "1x2048x2048")),
        "swin_t:stream",
    ),
    "models": _both_modes(
        *(f"{arch}:1x512x512" for arch in ("swin_t:w8", "swinv2_t:w8", "swin_t:w16")),
        *(f"{arch}:1x512x512" for arch in ("swinv2_t:w16", "swin_b:w12", "swinv2_b:w12")),
    ),
    "bfloat16": _both_modes(
        "swin_t:1x224x224", "swin_t:1x800x1344", "swinv2_t:1x512x512", precision=":bfloat16"
    ),
    "gpu": _both_modes(
        *(f"{arch}:{batch}x800x1344" for arch in ("swin_t", "swinv2_t") for batch in (2, 8)),
        precision=":bfloat16",
    ),
}
SETS["breadth"] = [case for name in ("sizes", "models", "bfloat16") for case in SETS[name]]
SYNTAX = (
    f"The sets are {', '.join(SETS)}. A case is ARCH[:wWINDOW]:INPUT:JOB[:bfloat16|:float16], "
    "where INPUT is NxHxW or stream and JOB is infer or train, as in swinv2_b:w16:2x640x480:infer."
)


@dataclass(frozen=True)
class Case:
    """One model, input and job."""

    name: str
    arch: str
    window: int
    batch: int
    size: tuple[int, int] | None
    train: bool
    precision: str | None

    def shapes(self) -> Iterator[list[tuple[int, ...]]]:
        """The inputs of each step. A stream's steps are of about equal work, but never repeat."""
        if self.size is not None:
            yield from itertools.repeat([(self.batch, 3, *self.size)])
        for step in itertools.count():
            # COCO's images after resizing: about 800 by 800 to 1333, portrait or landscape.
            sides = [(800 - 4 * step, 832 + 160 * i + 4 * step) for i in range(STREAM_LENGTH)]
            yield [(1, 3, *(side[::-1] if i % 2 else side)) for i, side in enumerate(sides)]


def parse_cases(text: str) -> list[Case]:
    """The cases of a named set, or the one that `text` spells out."""
    if text in SETS:
        return [case for name in SETS[text] for case in parse_cases(name)]
    if not (match := _PATTERN.fullmatch(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is no set or case. {SYNTAX}")
    size = (int(match["height"]), int(match["width"])) if match["batch"] else None
    window = int(match["window"] or get_architecture(match["arch"]).window_size)
    batch, train = int(match["batch"] or 1), match["mode"] == "train"
    return [Case(text, match["arch"], window, batch, size, train, match["precision"])]
