"""MMDetection's own consumers of predictions, given ours."""

import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.evaluation import CocoMetric, DumpDetResults
from mmdet.visualization import DetLocalVisualizer

from swin_det.structures.mask_tensor import MaskTensor
from tests.openmmlab.models.helpers import build_narrow_config, build_with_stock_twin

IMAGE = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    config = build_narrow_config(test_cfg__rcnn__max_per_img=5)
    config.test_dataloader.dataset.pipeline[1].scale = (160, 128)
    path = tmp_path_factory.mktemp("weights") / "detector.pth"
    meta = {"dataset_meta": {"classes": ["a", "b", "c"]}}
    torch.save({"state_dict": build_with_stock_twin()[0].state_dict(), "meta": meta}, path)
    return config, str(path)


@pytest.fixture
def results(saved):
    """One image's result as we return it, and again with plain tensors for masks."""
    model = init_detector(*saved, device="cpu", palette="random")
    ours, plain = (inference_detector(model, IMAGE) for _ in range(2))
    plain.pred_instances.masks = torch.from_numpy(plain.pred_instances.masks.numpy())
    assert isinstance(ours.pred_instances.masks, MaskTensor)
    assert plain.pred_instances.masks.shape == (5, 90, 120) and plain.pred_instances.masks.any()
    return ours, plain


def test_the_metrics_encode_our_masks(results, tmp_path):
    expected = [rle["counts"].encode() for rle in results[0].pred_instances.masks.to_rles()]
    coco, dump = CocoMetric(metric="segm"), DumpDetResults(str(tmp_path / "results.pkl"))
    coco.process({}, [results[0].to_dict() | {"instances": []}])
    dump.process({}, [results[0].to_dict()])
    for rles in (coco.results[0][1]["masks"], dump.results[0]["pred_instances"]["masks"]):
        assert [rle["counts"] for rle in rles] == expected


def test_the_visualiser_draws_our_masks(results):
    drawings = []
    for result in results:
        np.random.seed(0)
        visualiser = DetLocalVisualizer()
        visualiser.add_datasample("", IMAGE, result, draw_gt=False, pred_score_thr=0)
        drawings.append(visualiser.get_image())
    np.testing.assert_array_equal(*drawings)
    assert (drawings[0] != IMAGE).any()


def test_the_inferencer_returns_our_masks(saved, results):
    inferencer = DetInferencer(*saved, device="cpu", palette="random", show_progress=False)
    assert inferencer(IMAGE)["predictions"][0]["masks"] == results[0].pred_instances.masks.to_rles()
