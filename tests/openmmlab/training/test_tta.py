import copy

import pytest
import torch
from mmdet.models import DetTTAModel
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from mmengine.structures import InstanceData

from swin_det.openmmlab.training.tta import SwinTTAModel

HEIGHT, WIDTH = 30, 41


class StubDetector(torch.nn.Module):
    def test_step(self, data):
        raise NotImplementedError


def merge_views(model_class, views):
    config = ConfigDict(nms=dict(type="nms", iou_threshold=0.5), max_per_img=12)
    model = model_class(config, module=StubDetector())
    return model.merge_preds([copy.deepcopy(views)])[0].pred_instances


def rasterize_boxes(boxes):
    masks = torch.zeros(len(boxes), HEIGHT, WIDTH, dtype=torch.bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes.long().tolist(), strict=True):
        mask[top:bottom, left:right] = True
    return masks


def make_view(count, direction):
    corners = torch.randint(0, 12, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(8, 18, (count, 2))], 1).float()
    metainfo = dict(ori_shape=(HEIGHT, WIDTH), flip=bool(direction), flip_direction=direction)
    instances = InstanceData(
        bboxes=boxes, scores=torch.rand(count), labels=torch.randint(0, 2, (count,))
    )
    return DetDataSample(metainfo=metainfo, pred_instances=instances)


@pytest.mark.parametrize("direction", ["horizontal", "vertical", "diagonal"])
@pytest.mark.parametrize("counts", [(15, 15), (0, 4), (4, 0), (0, 0)])
def test_boxes_match_mmdet_and_masks_follow_their_boxes(direction, counts):
    torch.manual_seed(0)
    views = [make_view(counts[0], direction), make_view(counts[1], None)]
    expected = merge_views(DetTTAModel, views)
    for view in views:
        view.pred_instances.masks = rasterize_boxes(view.pred_instances.bboxes)
    actual = merge_views(SwinTTAModel, views)
    for key in ("bboxes", "scores", "labels"):
        assert torch.equal(actual.get(key), expected.get(key))
    assert torch.equal(actual.masks, rasterize_boxes(expected.bboxes))
