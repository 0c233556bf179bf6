"""Tile grids, and merging the tiles of a detector that finds exactly what a tile shows."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swin_det.structures.instances import Instances
from swin_det.structures.masks import RLEMasks
from swin_det.structures.tiles import MIN_OVERLAP, TileGrid, merge_tiles


def detect_visible(masks, labels, tile):
    visible = masks[:, tile[1] : tile[3], tile[0] : tile[2]]
    runs = RLEMasks.from_dense(visible, *visible.shape[1:])
    scores = 0.5 + 0.4 * runs.areas / masks.sum((1, 2))
    return Instances(runs.boxes.astype("f4"), labels, scores, runs.to_rles())[runs.areas > 0]


def generate_ellipses(seed, width=330, height=250):
    """Return disjoint masks, from far smaller than the overlap to larger than a tile."""
    generator, masks, boxes = np.random.default_rng(seed), [], []
    y, x = np.ogrid[:height, :width]
    for radius in np.geomspace(70, 4, 80):
        radii = radius * generator.uniform(0.6, 1, 2)
        center = generator.uniform(0, (width, height))
        if all((np.abs(center - other) > radii + sides).any() for other, sides in boxes):
            boxes.append((center, radii))
            masks.append(np.hypot((x - center[0]) / radii[0], (y - center[1]) / radii[1]) < 1)
    return np.array(masks), generator.integers(2, size=len(masks))


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(32, 900))
def test_tiles_cover_the_image_with_overlap(width, height, tile_size):
    tiles = TileGrid((width, height), tile_size).boxes
    assert (tiles[:, 2:] - tiles[:, :2] == np.minimum((width, height), tile_size)).all()
    assert tiles[0, :2].tolist() == [0, 0] and tiles[-1, 2:].tolist() == [width, height]
    for axis in (0, 1):
        assert (np.diff(np.unique(tiles[:, axis])) < tile_size * (1 - MIN_OVERLAP) + 1).all()


@pytest.mark.parametrize("seed", range(12))
def test_merging_restores_every_object_once(seed):
    masks, labels = generate_ellipses(seed)
    grid = TileGrid((330, 250), 100)
    merged = merge_tiles(grid, (detect_visible(masks, labels, tile) for tile in grid.boxes))
    expected = RLEMasks.from_dense(masks, 250, 330)

    def list_objects(boxes, labels, rles):
        return sorted(zip(boxes.tolist(), labels, [rle["counts"] for rle in rles], strict=True))

    assert list_objects(merged.boxes, merged.labels, merged.masks) == list_objects(
        expected.boxes, labels, expected.to_rles()
    )


def test_masks_without_boxes_are_merged():
    masks, labels = generate_ellipses(0)
    grid = TileGrid((330, 250), 100)
    parts = [detect_visible(masks, labels, tile) for tile in grid.boxes]
    merged = merge_tiles(grid, (replace(part, boxes=0 * part.boxes) for part in parts))
    assert merged.masks == merge_tiles(grid, parts).masks


def build_instances(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Instances(table[:, :4], table[:, 4].astype(int), table[:, 5])


def test_cut_piece_of_another_class_is_dropped():
    whole, piece = (
        build_instances((3, 0, 60, 30, 0, 0.9)),
        build_instances((78, 0, 100, 30, 1, 0.6)),
    )
    merged = merge_tiles(TileGrid((175, 50), 100), [piece, whole])
    assert merged.boxes.tolist() == [[78, 0, 135, 30]]


def test_overlapping_objects_of_one_tile_stay_separate():
    rows = np.array([(80, 0, 94, 30, 0, 0.9), (81, 5, 95, 35, 0, 0.8)])
    parts = [build_instances(*rows), build_instances(*rows - (75, 0, 75, 0, 0, 0))]
    np.testing.assert_array_equal(merge_tiles(TileGrid((175, 50), 100), parts).boxes, rows[:, :4])


def test_tiles_without_detections():
    assert merge_tiles(TileGrid((175, 50), 100), [build_instances()] * 2).boxes.shape == (0, 4)
