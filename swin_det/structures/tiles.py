"""Covering an image with overlapping tiles, and merging the tiles' detections across the seams."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from hotcoco import mask as rle_ops

from swin_det.structures.boxes import compute_ious
from swin_det.structures.instances import Instances
from swin_det.structures.masks import RLE, RLEMasks, to_json_rle

MIN_OVERLAP = 0.25  # of the tile size

_CORE_MARGIN = 0.03  # of the tile size: two tiles' estimates of one center differ by less
_EDGE_MARGIN = 0.01  # of the tile size: a box that ends this near a tile's edge may be cut
_MIN_SEAM_IOU = 0.5


@dataclass(frozen=True)
class TileGrid:
    """Evenly spaced tiles of one size, in row-major order, that cover an image.

    Attributes:
        image_size: The width and height.
        tile_size: The side of a tile, in image pixels. A shorter image side is not split.
    """

    image_size: tuple[int, int]
    tile_size: int

    def __len__(self) -> int:
        return math.prod(self.shape)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        return len(self._get_starts(1)), len(self._get_starts(0))

    @property
    def boxes(self) -> np.ndarray:
        """`(T, 4)` integer `x1, y1, x2, y2`."""
        starts = _combine_axes(self._get_starts(0), self._get_starts(1))
        return np.hstack([starts, np.minimum(starts + self.tile_size, self.image_size)])

    @property
    def owned_regions(self) -> np.ndarray:
        """`(T, 4)` `cores` with a margin. A tile keeps the detections centered in its region."""
        return self.cores + _CORE_MARGIN * self.tile_size * np.array([-1, -1, 1, 1])

    @property
    def cores(self) -> np.ndarray:
        """`(T, 4)` boxes that partition the plane at the middle of each overlap."""
        x, y = (
            np.concatenate([[-np.inf], (starts[:-1] + starts[1:] + self.tile_size) / 2, [np.inf]])
            for starts in map(self._get_starts, (0, 1))
        )
        return np.hstack([_combine_axes(x[:-1], y[:-1]), _combine_axes(x[1:], y[1:])])

    def iter_neighbors(self) -> Iterator[tuple[int, int]]:
        """Yield the indices of each pair of adjacent tiles, diagonal ones included."""
        row_count, column_count = self.shape
        for row, column in product(range(row_count), range(column_count)):
            for y, x in ((row, column + 1), *((row + 1, column + step) for step in (-1, 0, 1))):
                if y < row_count and 0 <= x < column_count:
                    yield row * column_count + column, y * column_count + x

    def contains_whole(self, tiles: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Return which `boxes` stay clear of those edges of their `tiles` that cut the image."""
        margin = _EDGE_MARGIN * self.tile_size
        starts, ends = tiles[..., :2], tiles[..., 2:]
        clears_start = (starts == 0) | (boxes[..., :2] > starts + margin)
        clears_end = (ends == self.image_size) | (boxes[..., 2:] < ends - margin)
        return (clears_start & clears_end).all(axis=-1)

    def _get_starts(self, axis: int) -> np.ndarray:
        last_start = max(self.image_size[axis] - self.tile_size, 0)
        step_count = math.ceil(last_start / (self.tile_size * (1 - MIN_OVERLAP)))
        return np.linspace(0, last_start, step_count + 1).round().astype(int)


def _combine_axes(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)


def merge_tiles(grid: TileGrid, tile_instances: Iterable[Instances]) -> Instances:
    """Return the whole image's detections, given each tile's in that tile's pixels.

    A tile keeps the detections that are centered in its core, and so sees the whole of any object
    up to the size of the overlap. Detections of adjacent tiles that coincide where both tiles see
    them are one object. If no tile contains that object, its box and mask are their union.
    """
    tiles = grid.boxes
    parts = [
        _select_owned(instances, tile, region, grid)
        for instances, tile, region in zip(tile_instances, tiles, grid.owned_regions, strict=True)
    ]
    pieces = Instances.cat(parts)
    assert pieces.scores is not None
    tile_indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    links = _find_links(grid, pieces, tile_indices)
    is_cut = ~grid.contains_whole(tiles[tile_indices], pieces.boxes)
    is_same_class = pieces.labels[links[:, 0]] == pieces.labels[links[:, 1]]
    # A cut piece can look like another class, which would leave it beside the whole object.
    mislabeled = {weaker for _, weaker in links[~is_same_class].tolist() if is_cut[weaker]}

    leaders, boxes, masks = [], [], []
    for group in _group_pieces(links[is_same_class], tile_indices, pieces.scores):
        if mislabeled.issuperset(group):
            continue
        hull = np.append(pieces.boxes[group, :2].min(axis=0), pieces.boxes[group, 2:].max(axis=0))
        sees_whole = grid.contains_whole(tiles[tile_indices[group]], hull)
        if sees_whole.any():
            group = [group[sees_whole.argmax()]]
        leaders.append(group[0])
        boxes.append(hull if len(group) > 1 else pieces.boxes[group[0]])
        if pieces.masks is not None:
            masks.append(_unite_masks([pieces.masks[index] for index in group]))
    return Instances(
        np.array(boxes, np.float32).reshape(-1, 4),
        pieces.labels[leaders],
        pieces.scores[leaders],
        None if pieces.masks is None else masks,
        mask_scores=None if pieces.mask_scores is None else pieces.mask_scores[leaders],
    )


def _select_owned(
    instances: Instances, tile: np.ndarray, region: np.ndarray, grid: TileGrid
) -> Instances:
    """Return the instances that are centered in `region`, in the image's pixels."""
    left, top, right, bottom = tile.tolist()
    masks: Any = instances.masks
    runs = RLEMasks.from_rles(masks or (), bottom - top, right - left)
    # A detector of masks alone, such as SOLO, returns zeros as boxes.
    boxes = runs.boxes if masks and not instances.boxes.any() else instances.boxes
    boxes = (boxes + np.array([left, top, left, top])).astype(np.float32)
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    is_owned = ((centers > region[:2]) & (centers < region[2:])).all(axis=1)
    owned = instances[is_owned]
    if masks:
        masks = runs[is_owned].embed(left, top, *grid.image_size[::-1]).to_rles()
    return Instances(boxes[is_owned], owned.labels, owned.scores, masks, None, owned.mask_scores)


def _find_links(grid: TileGrid, pieces: Instances, tile_indices: np.ndarray) -> np.ndarray:
    """Return `(K, 2)` pairs of pieces that coincide in an overlap, the higher score first.

    The pairs are sorted by descending product of that IoU and the lower score.
    """
    assert pieces.scores is not None
    tiles, bounds = grid.boxes, tile_indices.searchsorted(np.arange(len(grid) + 1))
    pairs, ious = [np.zeros((0, 2), int)], [np.zeros(0)]
    for neighbors in grid.iter_neighbors():
        both = tiles[list(neighbors)]
        lower, upper = np.tile(both[:, :2].max(axis=0), 2), np.tile(both[:, 2:].min(axis=0), 2)
        first, second = (pieces.boxes[slice(*bounds[i : i + 2])] for i in neighbors)
        overlap_ious = compute_ious(first.clip(lower, upper), second.clip(lower, upper))
        is_linked = overlap_ious > _MIN_SEAM_IOU
        pairs.append(np.argwhere(is_linked) + bounds[list(neighbors)])
        ious.append(overlap_ious[is_linked])
    links = np.concatenate(pairs)
    scores = pieces.scores[links]
    links = np.where(scores[:, :1] >= scores[:, 1:], links, links[:, ::-1])
    return links[np.argsort(-np.concatenate(ious) * scores.min(axis=1), kind="stable")]


def _group_pieces(
    links: np.ndarray, tile_indices: np.ndarray, scores: np.ndarray
) -> Iterator[list[int]]:
    """Yield each object's pieces by descending score. Two pieces of one tile are two objects."""
    groups = [[index] for index in range(len(scores))]
    for first, second in links.tolist():
        if set(tile_indices[groups[first]]).isdisjoint(tile_indices[groups[second]]):
            united = groups[first] + groups[second]
            for index in united:
                groups[index] = united
    for index, group in enumerate(groups):
        if group[0] == index:
            yield sorted(group, key=lambda piece: -scores[piece])


def _unite_masks(masks: list[Any]) -> RLE:
    return masks[0] if len(masks) == 1 else to_json_rle(rle_ops.merge(masks))
