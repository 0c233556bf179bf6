"""Telling a wider scene, which needs tiles, from a sharper picture of an ordinary one.

A detector is most confident at the scale that it was trained on. The whole image and a few probe
tiles of each candidate size therefore compete by confidence.
"""

import math
from dataclasses import dataclass

import numpy as np

from swin_det.openmmlab.config.tiling import MIN_TILE_SIZE
from swin_det.openmmlab.predictor import Predictor
from swin_det.structures.instances import Instances
from swin_det.structures.tiles import TileGrid

_MIN_SIZE_RATIO = 2  # of an image's long side to a tile at the training scale
_MIN_UNKNOWN_SIZE_RATIO = 3  # to the model's input, if the training scale is unknown
_LARGE_OBJECT_RATIO = 1 / 8  # of the image's long side: such objects have not been shrunk too far
_PROBE_QUANTILES = (0, 0.125, 0.25)  # in the tiles' order by descending contrast
_CONTRAST_SAMPLES = 16  # along a tile's side
_SUFFICIENT_CONFIDENCE = 0.85
_MIN_CONFIDENCE_GAIN = 0.1


@dataclass(frozen=True)
class TileSelector:
    """Chooses an image's tile size.

    Attributes:
        predictor: Runs the probe tiles.
        training_scale: Model pixels for each pixel of a training image, or None if unknown.
    """

    predictor: Predictor
    training_scale: float | None

    def list_candidates(self, image_size: tuple[int, int]) -> list[int]:
        """Return the tile sizes to try, the likeliest first; none unless the image is large."""
        if (input_side := self.predictor.pipeline.get_square_side()) is None:
            return []
        base = round(input_side / (self.training_scale or 1))
        min_ratio = _MIN_SIZE_RATIO if self.training_scale else _MIN_UNKNOWN_SIZE_RATIO
        factors = [1, 0.5, 2] if self.training_scale else [1, 2, 4, 8]
        if max(image_size) < min_ratio * base:
            return []
        return _filter_sizes([base * factor for factor in factors], image_size)

    def select_tile_size(self, image: np.ndarray, whole: Instances) -> int:
        """Return the tile size for a large `image`, or 0 if its `whole` detections should stand."""
        assert whole.scores is not None
        image_size = image.shape[1], image.shape[0]
        boxes = whole.boxes[whole.scores >= self.predictor.confident_score]
        sides = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
        if len(sides) and np.median(sides) >= _LARGE_OBJECT_RATIO * max(image_size):
            return 0
        first, *others = self.list_candidates(image_size)
        scores = {first: self._run_probes(image, first)}

        def try_sizes(sizes: list[int]) -> int:
            """Probe until one size is good enough, and return the best so far."""
            for size in sizes:
                if max(map(_compute_confidence, scores.values())) < _SUFFICIENT_CONFIDENCE:
                    scores[size] = self._run_probes(image, size)
            return max(scores, key=lambda size: _compute_confidence(scores[size]))

        best = try_sizes(others)
        if not (scores[best] >= self.predictor.confident_score).any():
            # With no object found anywhere, the scene may be wide and sparse.
            return first if self.training_scale and not len(boxes) else 0
        best = try_sizes(_filter_sizes([best / math.sqrt(2), best * math.sqrt(2)], image_size))
        confidence = _compute_confidence(scores[best])
        if self.training_scale:
            gain = confidence - _compute_confidence(scores[first])
            best = best if gain > _MIN_CONFIDENCE_GAIN else first
        return best if confidence > _compute_confidence(whole.scores) + _MIN_CONFIDENCE_GAIN else 0

    def _run_probes(self, image: np.ndarray, tile_size: int) -> np.ndarray:
        """Return the scores in a few tiles of high contrast, where objects are likeliest."""
        tiles = TileGrid((image.shape[1], image.shape[0]), tile_size).boxes
        step = max(tile_size // _CONTRAST_SAMPLES, 1)
        contrasts = [image[y1:y2:step, x1:x2:step].std((0, 1)).sum() for x1, y1, x2, y2 in tiles]
        ranks = np.unique(np.multiply(_PROBE_QUANTILES, len(tiles)).astype(int))
        probes = tiles[np.argsort(np.negative(contrasts), kind="stable")[ranks]]
        results = self.predictor.predict_regions(image, probes, np.zeros_like(probes))
        scores = Instances.cat([instances for instances, _ in results]).scores
        assert scores is not None
        return scores


def _filter_sizes(sizes: list[float], image_size: tuple[int, int]) -> list[int]:
    """Round `sizes`, and drop those that are tiny or nearly the whole image."""
    return [round(size) for size in sizes if MIN_TILE_SIZE <= size < max(image_size) / 1.4]


def _compute_confidence(scores: np.ndarray) -> float:
    """Return the mean score weighted by score, so that many near-zero ones hardly count."""
    return float(np.square(scores).sum() / max(scores.sum(), 1e-9))
