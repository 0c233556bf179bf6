import copy
import pickle

import numpy as np
import pytest
import torch

from swin_det.structures.mask_tensor import MaskTensor, to_rle_masks
from swin_det.structures.masks import RLEMasks


@pytest.fixture
def dense():
    return torch.rand(3, 5, 6, generator=torch.Generator().manual_seed(0)) > 0.5


KEEP_COMPACT = [
    lambda masks: masks[torch.tensor([True, False, True])],
    lambda masks: masks[torch.tensor([2])],
    lambda masks: masks[1:][[0]],
    lambda masks: masks.detach().cpu().to("cpu"),
    lambda masks: pickle.loads(pickle.dumps(masks)),
    copy.deepcopy,
]
READ_PIXELS = [
    lambda masks: masks.sum((1, 2)),
    lambda masks: masks[1],
    lambda masks: masks[:, 1:3],
    lambda masks: masks.float().mean(),
    lambda masks: masks.to(torch.uint8),
    lambda masks: torch.cat([masks, ~masks]),
    lambda masks: torch.stack(tensors=list(masks)),
    lambda masks: torch.from_numpy(masks.numpy()),
    lambda masks: torch.from_numpy(np.asarray(masks)),
    lambda masks: torch.as_tensor(masks, dtype=torch.float32),
    lambda masks: torch.tensor(masks.tolist()),
    lambda masks: torch.arange(90).view(3, 5, 6)[masks],
]


@pytest.mark.parametrize("operation", KEEP_COMPACT)
def test_structural_operations_do_not_decode(dense, operation, monkeypatch):
    with monkeypatch.context() as patched:
        patched.delattr(RLEMasks, "to_dense")
        result = operation(MaskTensor(to_rle_masks(dense)))
        assert (len(result), result.shape, result.dtype) == (
            len(operation(dense)),
            operation(dense).shape,
            torch.bool,
        )
        runs = to_rle_masks(result)
    np.testing.assert_array_equal(runs.to_dense(), operation(dense))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("operation", READ_PIXELS)
def test_operations_match_dense_tensor(dense, operation, inference):
    with torch.inference_mode(inference):
        masks = MaskTensor(to_rle_masks(dense))
    assert torch.equal(operation(masks), operation(dense))


def test_in_place_writes_persist(dense):
    masks = MaskTensor(to_rle_masks(dense))
    for target in (masks, dense):
        target[0, :2] = True
        target[1].zero_()
        target[1:][1] = True
    np.testing.assert_array_equal(to_rle_masks(masks).to_dense(), dense)
