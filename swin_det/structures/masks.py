"""Instance masks as vertical runs, whose memory grows with box width instead of image area."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from hotcoco import mask as rle_ops

RLE = dict[str, Any]  # COCO's {"size": [height, width], "counts": ...}


@dataclass(frozen=True, eq=False)
class RLEMasks:
    """The binary masks of one image.

    Attributes:
        runs: `(R, 4)` int32 rows of `instance, x, top, bottom`: pixels `top:bottom` of column `x`
            are set. Rows are sorted, and runs are neither empty nor adjacent.
        count: The number of masks, empty ones included.
        height: The image height.
        width: The image width.
    """

    runs: np.ndarray
    count: int
    height: int
    width: int

    @classmethod
    def from_runs(
        cls, columns: Sequence[np.ndarray], count: int, height: int, width: int
    ) -> RLEMasks:
        """Build from sorted `instance, x, top, bottom` columns. Runs may be empty or adjacent."""
        runs = np.stack(columns, axis=1).astype(np.int32)
        runs = runs[runs[:, 2] < runs[:, 3]]
        is_start = np.ones(len(runs), bool)
        is_start[1:] = (runs[1:, :2] != runs[:-1, :2]).any(1) | (runs[1:, 2] > runs[:-1, 3])
        merged = runs[is_start]
        merged[:, 3] = runs[np.roll(is_start, -1), 3]
        return cls(merged, count, height, width)

    @classmethod
    def from_rles(cls, rles: Iterable[Mapping[str, Any]], height: int, width: int) -> RLEMasks:
        """Build from COCO RLEs, compressed or not, each of size `(height, width)`."""
        edges = [np.cumsum(_decode_counts(rle["counts"])) for rle in rles]
        return cls._from_edges(edges, height, width)

    @classmethod
    def from_dense(cls, masks: Iterable[np.ndarray], height: int, width: int) -> RLEMasks:
        """Build from `(height, width)` arrays, read one at a time. Non-zero is foreground."""
        flat = (np.not_equal(mask, 0).ravel(order="F") for mask in masks)
        edges = [np.flatnonzero(np.diff(pixels, prepend=False, append=False)) for pixels in flat]
        return cls._from_edges(edges, height, width)

    @classmethod
    def _from_edges(cls, edges: list[np.ndarray], height: int, width: int) -> RLEMasks:
        """Build from the column-major offsets at which each mask changes value."""
        pairs = [edge[: len(edge) // 2 * 2].reshape(-1, 2) for edge in edges]
        instance = np.repeat(np.arange(len(pairs)), [len(pair) for pair in pairs])
        start, stop = np.concatenate([np.empty((0, 2), np.int64), *pairs]).T
        span, x = _concatenate_ranges(start // height, -(-stop // height))
        top, bottom = (np.clip(end[span] - x * height, 0, height) for end in (start, stop))
        return cls.from_runs([instance[span], x, top, bottom], len(pairs), height, width)

    @classmethod
    def cat(cls, parts: Sequence[RLEMasks]) -> RLEMasks:
        """Concatenate masks of the same image size."""
        offsets = np.cumsum([0, *map(len, parts)])
        runs = np.concatenate([part.runs for part in parts])
        runs[:, 0] += np.repeat(offsets[:-1], [len(part.runs) for part in parts])
        return cls(runs, int(offsets[-1]), parts[0].height, parts[0].width)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> RLEMasks:
        """Select masks with an integer, a slice, an index array or a boolean array."""
        index = index if isinstance(index, slice | list) else np.asarray(index)
        selected = np.atleast_1d(np.arange(self.count)[index])
        instance, rows = _concatenate_ranges(*self._get_row_bounds(selected))
        runs = self.runs[rows]
        runs[:, 0] = instance
        return RLEMasks(runs, len(selected), self.height, self.width)

    @property
    def areas(self) -> np.ndarray:
        """`(N,)` pixel counts."""
        lengths = self.runs[:, 3] - self.runs[:, 2]
        return np.bincount(self.runs[:, 0], lengths, self.count).astype(np.int64)

    @property
    def boxes(self) -> np.ndarray:
        """`(N, 4)` tight `x1, y1, x2, y2` boxes with exclusive ends; zeros for an empty mask."""
        _, x, top, bottom = self.runs.T
        start, stop = self._get_row_bounds(np.arange(self.count))
        is_nonempty = start < stop
        start, stop = start[is_nonempty], stop[is_nonempty]
        y1, y2 = np.minimum.reduceat(top, start), np.maximum.reduceat(bottom, start)
        boxes = np.zeros((self.count, 4), np.int64)
        boxes[is_nonempty] = np.stack([x[start], y1, x[stop - 1] + 1, y2], axis=1)
        return boxes

    def patch(self, index: int) -> tuple[np.ndarray, int, int]:
        """Return one mask cropped to its tight box, as `(boolean array, x1, y1)`."""
        start, stop = self._get_row_bounds(np.array(range(self.count)[index]))
        _, x, top, bottom = self.runs[start:stop].T.astype(np.int64)
        if not len(x):
            return np.zeros((0, 0), bool), 0, 0
        x1, y1 = int(x[0]), int(top.min())
        height, width = int(bottom.max()) - y1, int(x[-1]) + 1 - x1
        edges = ((x - x1) * height + np.stack([top, bottom]) - y1).ravel(order="F")
        lengths = np.diff(edges, prepend=0, append=height * width)
        pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        return pixels.reshape(width, height).T, x1, y1

    def to_dense(self) -> np.ndarray:
        """Return an `(N, H, W)` boolean array. No other method allocates per image pixel."""
        dense = np.zeros((self.count, self.height, self.width), bool)
        for index, mask in enumerate(dense):
            patch, left, top = self.patch(index)
            mask[top : top + patch.shape[0], left : left + patch.shape[1]] = patch
        return dense

    def to_rles(self) -> list[RLE]:
        """Return compressed COCO RLEs with string counts, ready for JSON."""
        pixel_count = self.height * self.width
        edges = self.runs[:, 1:2].astype(np.int64) * self.height + self.runs[:, 2:]
        # COCO merges a run that ends one column with a run that starts the next.
        is_continued = (edges[:-1, 1] == edges[1:, 0]) & (self.runs[:-1, 0] == self.runs[1:, 0])
        keep = edges < pixel_count
        keep[:-1, 1] &= ~is_continued
        keep[1:, 0] &= ~is_continued
        instance, edges = np.repeat(self.runs[:, 0], 2)[keep.ravel()], edges[keep]
        bounds = instance.searchsorted(np.arange(self.count + 1))
        edges = np.insert(edges, bounds[1:], pixel_count)
        bounds += np.arange(self.count + 1)
        lengths = np.diff(edges, prepend=0)
        lengths[bounds[:-1]] = edges[bounds[:-1]]
        return [
            encode_run_lengths(lengths[start:stop].tolist(), self.height, self.width)
            for start, stop in pairwise(bounds.tolist())
        ]

    def resample(self, rows: np.ndarray, columns: np.ndarray) -> RLEMasks:
        """Return the masks whose pixel `(y, x)` is `(rows[y], columns[x])`, or unset outside.

        This implements nearest-neighbor resizing, cropping, padding and horizontal flipping.
        `rows` must be non-decreasing.
        """
        instance, x, top, bottom = (self.runs[:, field] for field in range(4))
        column_order = np.argsort(columns, kind="stable")
        sorted_columns = columns[column_order]
        run, position = _concatenate_ranges(
            sorted_columns.searchsorted(x, "left"), sorted_columns.searchsorted(x, "right")
        )
        order = np.lexsort((column_order[position], instance[run]))
        run, x = run[order], column_order[position[order]]
        top, bottom = (np.searchsorted(rows, end)[run] for end in (top, bottom))
        return RLEMasks.from_runs(
            [instance[run], x, top, bottom], self.count, len(rows), len(columns)
        )

    def embed(self, left: int, top: int, height: int, width: int) -> RLEMasks:
        """Return the masks as a region at `(left, top)` of a larger image of the given size."""
        offsets = np.array([0, left, top, top], np.int32)
        return RLEMasks(self.runs + offsets, self.count, height, width)

    def flip_vertical(self) -> RLEMasks:
        """Return the masks flipped top to bottom."""
        instance, x, top, bottom = self.runs.T
        runs = np.stack([instance, x, self.height - bottom, self.height - top], axis=1)
        return RLEMasks(runs[np.lexsort((-top, x, instance))], self.count, self.height, self.width)

    def _get_row_bounds(self, instances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        column = self.runs[:, 0]
        instances = instances.astype(column.dtype)  # Otherwise each search converts the column.
        return column.searchsorted(instances, "left"), column.searchsorted(instances, "right")


def to_json_rle(rle: RLE) -> RLE:
    """Return a compressed RLE with string counts and integer sizes."""
    counts, (height, width) = rle["counts"], rle["size"]
    text = counts.decode("ascii") if isinstance(counts, bytes) else counts
    return {"size": [int(height), int(width)], "counts": text}


def encode_run_lengths(lengths: list[int], height: int, width: int) -> RLE:
    """Compress alternating background and foreground run lengths."""
    uncompressed = {"size": [height, width], "counts": lengths}
    return to_json_rle(rle_ops.frPyObjects(uncompressed, height, width))


def encode_segmentation(segmentation: list[list[float]] | RLE, height: int, width: int) -> RLE:
    """Convert COCO polygons or an RLE to one compressed RLE, with the COCO API's pixels."""
    if isinstance(segmentation, list):
        parts = [rle_ops.fr_poly(polygon, height, width) for polygon in segmentation]
        return to_json_rle(rle_ops.merge(parts))
    if isinstance(segmentation["counts"], list):
        return encode_run_lengths(segmentation["counts"], *segmentation["size"])
    return to_json_rle(segmentation)


def encode_patch(patch: np.ndarray, left: int, top: int, height: int, width: int) -> RLE:
    """Encode a boolean crop that lies inside an image at `(left, top)`, at the crop's cost."""
    x, y = np.nonzero(np.diff(patch.T, prepend=False, append=False))
    columns = [np.zeros_like(x[::2]), x[::2] + left, y[::2] + top, y[1::2] + top]
    return RLEMasks.from_runs(columns, 1, height, width).to_rles()[0]


def _concatenate_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range index and the value of each element of all `range(start, stop)`."""
    lengths = stops - starts
    range_index = np.repeat(np.arange(len(lengths)), lengths)
    return range_index, np.arange(len(range_index)) + (stops - np.cumsum(lengths))[range_index]


def _decode_counts(counts: str | bytes | Sequence[int]) -> np.ndarray:
    """Return COCO's counts as integers. The RLE libraries only decode to a full-size array."""
    if not isinstance(counts, str | bytes) or not counts:
        return np.array(list(counts), np.int64)
    encoded = counts.encode() if isinstance(counts, str) else counts
    codes = np.frombuffer(encoded, np.uint8).astype(np.int64) - 48
    # Five bits per character, least significant first. Bit 5 is the continuation flag, and bit 4
    # of the last character is the sign.
    is_last = codes & 32 == 0
    starts = np.flatnonzero(np.roll(is_last, 1))
    _, digit = _concatenate_ranges(np.zeros_like(starts), np.diff(starts, append=len(codes)))
    lengths = np.add.reduceat(((codes & 31) - is_last * (codes & 16) * 2) << (5 * digit), starts)
    # From the fourth on, each count is stored as its difference from the count two before.
    lengths[1::2], lengths[2::2] = np.cumsum(lengths[1::2]), np.cumsum(lengths[2::2])
    return lengths
