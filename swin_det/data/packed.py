"""Strings and segmentations in flat buffers.

A forked data loader worker copies every memory page on which it changes a reference count, so
nothing that grows with the dataset is stored as one Python object per item.
"""

import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from hotcoco import mask as rle_ops

from swin_det.data.validation import check_size_limits
from swin_det.structures.masks import RLE, encode_run_lengths, encode_segmentation, to_json_rle

# Segmentation indices that refer to no segmentation.
ABSENT = -1
MALFORMED = -2

_POINT_BYTES = 16
_RLE_HEADER_LENGTH = 7  # segmentation index, mask height and width, box x, y, width and height
# Rasterizing a polygon takes time in proportion to its perimeter, so coordinates are limited to a
# multiple of the image's long side.
_MAX_COORDINATE_FACTOR = 10
_DEFAULT_LONG_SIDE = 20_000


class PackedStrings(Sequence[str]):
    """An append-only list of strings, indexed by non-negative integers."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._bytes = bytearray()
        self._offsets = array("q", [0])
        for string in strings:
            self.append(string)

    def append(self, string: str) -> None:
        self._bytes += string.encode("utf-8", "surrogatepass")
        self._offsets.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        encoded = self._bytes[self._offsets[index] : self._offsets[index + 1]]
        return encoded.decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self)))


class PackedSegmentations:
    """The polygons and RLEs of one annotation source, addressed by the index that `add` returns."""

    def __init__(self, source_name: str) -> None:
        self._source_name = source_name
        self._coordinates = array("d")
        self._coordinate_offsets = array("q", [0])  # by polygon
        self._polygon_offsets = array("q", [0])  # by segmentation
        self._rle_rows = array("q")  # by segmentation; ABSENT for polygons
        self._rle_counts = PackedStrings()
        self._rle_headers: array[int] = array("q")

    def add(self, segmentation: Any) -> int:
        """Store a COCO `segmentation` value. Return its index, `ABSENT` or `MALFORMED`."""
        try:
            if not segmentation:
                return ABSENT
            if type(segmentation) is dict:
                return self._add_rles([segmentation])
            if type(segmentation[0]) is dict:
                return self._add_rles(segmentation)
            return self._add_polygons(segmentation)
        except (TypeError, ValueError, KeyError, OverflowError):
            return MALFORMED

    def pack_record(self, record: dict[str, Any]) -> dict[str, Any]:
        """Replace the record's `segmentation` with its index.

        As a JSON `object_hook`, this frees coordinates during parsing. They are most of a file, and
        take four times the memory as Python floats.
        """
        if "segmentation" in record:
            record["segmentation"] = self.add(record["segmentation"])
        return record

    def get(self, index: int) -> list[list[float]] | RLE | None:
        """Return a segmentation as COCO polygons or a compressed RLE; None if `index < 0`."""
        if index < 0:
            return None
        if (row := self._rle_rows[index]) != ABSENT:
            start = _RLE_HEADER_LENGTH * row
            size = self._rle_headers[start + 1 : start + 3].tolist()
            return {"size": size, "counts": self._rle_counts[row]}
        first, last = self._polygon_offsets[index : index + 2]
        spans = pairwise(self._coordinate_offsets[first : last + 1])
        return [self._coordinates[start:stop].tolist() for start, stop in spans]

    def get_rle(self, index: int, height: int, width: int) -> RLE | None:
        """Return a segmentation as a compressed RLE; None if `index < 0`."""
        segmentation = self.get(index)
        return None if segmentation is None else encode_segmentation(segmentation, height, width)

    def get_boxes(self, indices: np.ndarray) -> np.ndarray:
        """Return the `(N, 4)` xywh bounding boxes, with NaN for negative indices."""
        boxes = np.full((len(self._rle_rows) + 1, 4), np.nan)
        if len(self._coordinates):
            points = np.frombuffer(self._coordinates).reshape(-1, 2)
            rows = np.flatnonzero(np.array(self._rle_rows) == ABSENT)
            starts = np.array(self._coordinate_offsets)[np.array(self._polygon_offsets)[rows]] // 2
            for axis in (0, 1):
                boxes[rows, axis] = np.minimum.reduceat(points[:, axis], starts)
                boxes[rows, axis + 2] = np.maximum.reduceat(points[:, axis], starts)
            with np.errstate(invalid="ignore", over="ignore"):
                boxes[:, 2:] -= boxes[:, :2]
        headers = np.array(self._rle_headers).reshape(-1, _RLE_HEADER_LENGTH)
        boxes[headers[:, 0]] = headers[:, 3:]
        return boxes[np.maximum(indices, ABSENT)]

    def get_rle_sizes(self, indices: np.ndarray) -> np.ndarray:
        """Return the `(N, 2)` image width and height that each RLE declares; 0 for the others."""
        sizes = np.zeros((len(self._rle_rows) + 1, 2), np.int64)
        headers = np.array(self._rle_headers).reshape(-1, _RLE_HEADER_LENGTH)
        sizes[headers[:, 0]] = headers[:, [2, 1]]
        return sizes[np.maximum(indices, ABSENT)]

    def fill_image_sizes(self, indices: np.ndarray, rows: np.ndarray, sizes: np.ndarray) -> None:
        """Set each unknown (zero) entry of `sizes[rows]` to the size that its RLE declares."""
        rle_sizes = self.get_rle_sizes(indices)
        is_new = ~sizes[rows].any(axis=1) & rle_sizes.all(axis=1)
        sizes[rows[is_new]] = rle_sizes[is_new]

    def has_wrong_size(self, indices: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return which segmentations are RLEs of another size than their image's known size."""
        rle_sizes = self.get_rle_sizes(indices)
        return sizes.all(axis=1) & rle_sizes.any(axis=1) & (rle_sizes != sizes).any(axis=1)

    def is_invalid(self, indices: np.ndarray, boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return which segmentations are malformed, of a wrong size or far outside their image."""
        long_sides = np.where(sizes.all(axis=1), sizes.max(axis=1), _DEFAULT_LONG_SIDE)
        is_in_range = np.abs(boxes).max(axis=1) <= _MAX_COORDINATE_FACTOR * long_sides
        is_out_of_range = (indices >= 0) & ~is_in_range
        return (indices == MALFORMED) | self.has_wrong_size(indices, sizes) | is_out_of_range

    def _add_polygons(self, segmentation: Any) -> int:
        for polygon in _pack_polygons(segmentation):
            if len(polygon) >= 3 * _POINT_BYTES and len(polygon) % _POINT_BYTES == 0:
                self._coordinates.frombytes(polygon)
                self._coordinate_offsets.append(len(self._coordinates))
        if len(self._coordinate_offsets) - 1 == self._polygon_offsets[-1]:
            return ABSENT
        return self._append_entry(rle_row=ABSENT)

    def _add_rles(self, parts: list[RLE]) -> int:
        if not any(part["counts"] for part in parts):
            return ABSENT
        rles = [self._compress_rle(part) for part in parts]
        rle = rles[0] if len(rles) == 1 else to_json_rle(rle_ops.merge(rles))
        box = rle_ops.to_bbox(rle).astype(int).tolist()  # Raises on corrupt counts.
        self._rle_headers.extend([len(self._rle_rows), *rle["size"], *box])
        self._rle_counts.append(rle["counts"])
        return self._append_entry(rle_row=len(self._rle_counts) - 1)

    def _compress_rle(self, rle: RLE) -> RLE:
        height, width = (int(side) for side in rle["size"])
        check_size_limits(width, height, f"a mask in {self._source_name}")
        if isinstance(rle["counts"], str):
            return {"size": [height, width], "counts": rle["counts"]}
        lengths = [int(length) for length in rle["counts"]]
        if sum(lengths) != height * width:
            raise ValueError("the run lengths do not sum to the mask size")
        return encode_run_lengths(lengths, height, width)

    def _append_entry(self, rle_row: int) -> int:
        self._polygon_offsets.append(len(self._coordinate_offsets) - 1)
        self._rle_rows.append(rle_row)
        return len(self._rle_rows) - 1


def _pack_polygons(segmentation: Any) -> list[bytes]:
    """Return each polygon as float64 bytes. Points may be nested, and the outer list omitted."""
    if type(segmentation) is not list:
        raise TypeError("the segmentation is not a list")
    first = segmentation[0]
    if type(first) is not list or (len(first) == 2 and {*map(len, segmentation)} == {2}):
        segmentation = [segmentation]
    try:
        return [struct.pack(f"{len(polygon)}d", *polygon) for polygon in segmentation]
    except struct.error:
        return [np.array(polygon, np.float64).tobytes() for polygon in segmentation]
