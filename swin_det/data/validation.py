"""Dataset problems, input limits, and the detection of boxes in a wrong format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from swin_det.errors import DatasetError
from swin_det.structures.boxes import exceeds_image, is_normalized, is_valid_xyxy
from swin_det.utils.formatting import format_list

MAX_PIXELS = 400_000_000
MAX_SIDE = 200_000
SKIP_ADVICE = "exclude them with --skip-bad (in a config, skip_bad=True)"
MIN_EVIDENCE_COUNT = 3  # Fewer inconsistent boxes say nothing about a file's box format.


@dataclass(frozen=True)
class Problem:
    """All occurrences of one type of problem.

    Attributes:
        summary: The description.
        subjects: The images or annotations concerned.
        blocking: Whether it stops a run, unless `skip_bad` excludes the subjects.
        fatal: Whether it stops a run even with `skip_bad`.
        count: The number of instances, where a subject is an image with several.
    """

    summary: str
    subjects: Sequence[str] = ()
    blocking: bool = False
    fatal: bool = False
    count: int | None = None

    @property
    def text(self) -> str:
        """The summary, the number of occurrences and the first five subjects."""
        return self.describe(5)

    def describe(self, max_subjects: int | None = None) -> str:
        """Return `text` with up to `max_subjects` subjects, or with all of them."""
        if not self.subjects:
            return self.summary
        max_subjects = max_subjects or len(self.subjects)
        has_commas = any(", " in subject for subject in self.subjects[:max_subjects])
        listing = format_list(self.subjects, max_subjects, "; " if has_commas else ", ")
        if self.count and len(self.subjects) > max_subjects:
            listing += " images"
        return f"{self.summary} ({self.count or len(self.subjects):,}): {listing}"

    def stops_run(self, skip_bad: bool) -> bool:
        """Return whether a run with that `skip_bad` setting must not start."""
        return self.fatal or (self.blocking and not skip_bad)


def report_problem(summary: str, subjects: Iterable[str], blocking: bool = False) -> list[Problem]:
    """Return a list of one problem, or an empty list if there are no subjects."""
    subjects = tuple(subjects)
    return [Problem(summary, subjects, blocking)] if subjects else []


def report_instance_problem(
    summary: str, image_rows: np.ndarray, image_names: Sequence[str], blocking: bool = False
) -> list[Problem]:
    """Like `report_problem`, with instances counted by image. `image_rows` has one per instance."""
    rows, counts = (column.tolist() for column in np.unique(image_rows, return_counts=True))
    subjects = tuple(
        f"{count:,} in {image_names[row]!r}" for row, count in zip(rows, counts, strict=True)
    )
    return [Problem(summary, subjects, blocking, count=len(image_rows))] if subjects else []


def raise_if_any(summary: str, subjects: Iterable[str], advice: str) -> None:
    """Raise a `DatasetError` that lists the subjects, if there are any."""
    for problem in report_problem(summary, dict.fromkeys(subjects)):
        raise DatasetError(f"{problem.text}. {advice}")


def raise_on_errors(problems: Iterable[Problem], skip_bad: bool) -> None:
    """Raise one `DatasetError` for all problems that stop a run, if there are any."""
    errors = [problem for problem in problems if problem.stops_run(skip_bad)]
    lines = list(dict.fromkeys(problem.text for problem in errors))
    if not all(problem.fatal for problem in errors):
        lines.append(f"Fix these, or {SKIP_ADVICE}.")
    if lines:
        raise DatasetError("\n".join(lines))


def check_size_limits(width: float, height: float, subject: str) -> None:
    """Raise a `DatasetError` for an image or mask whose declared size is too large."""
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise DatasetError(
            f"{subject} is {width}×{height} pixels, above the limit of "
            f"{MAX_PIXELS // 10**6} megapixels and {MAX_SIDE:,} pixels per side. "
            "Correct its size, or cut it into tiles."
        )


def diagnose_box_format(boxes: np.ndarray, image_sizes: np.ndarray) -> str | None:
    """Return how most boxes contradict `x, y, width, height` in pixels, or None if they do not.

    Args:
        boxes: `(N, 4)` as written in the file.
        image_sizes: `(N, 2)` width and height of each box's image, or 0 where unknown.
    """
    if not len(boxes):
        return None
    if is_normalized(boxes).mean() > 0.5:
        return "look normalized to 0-1"
    has_size = image_sizes.all(axis=1)
    fits_only_as_xyxy = (
        is_valid_xyxy(boxes)
        & (boxes[:, 2:] <= image_sizes + 1).all(axis=1)
        & exceeds_image(boxes, image_sizes, fraction=0.05)
    )
    min_count = max(MIN_EVIDENCE_COUNT, len(boxes) / 10)
    if is_valid_xyxy(boxes).mean() > 0.5 and fits_only_as_xyxy.sum() >= min_count:
        return "look like x1, y1, x2, y2"
    outside_count = (exceeds_image(boxes, image_sizes) & has_size).sum()
    if outside_count >= MIN_EVIDENCE_COUNT and outside_count > len(boxes) / 2:
        return "extend far outside their image"
    return None
