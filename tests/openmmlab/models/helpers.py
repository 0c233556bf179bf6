import copy
from contextlib import contextmanager
from functools import partialmethod

import numpy as np
import pytest
import torch
from mmdet.models.task_modules import RandomSampler
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from scipy.optimize import linear_sum_assignment

from swin_det.openmmlab.config.load import load_config
from swin_det.openmmlab.datasets.masks import CompactMasks
from swin_det.openmmlab.models import task_modules
from tests.reference import randomize_parameters, relative_error
from tools.benchmarks.stock import build_stock_config

HEIGHT, WIDTH, CLASSES = 128, 160, 3
MASK_RCNN, CASCADE = "mask_rcnn_swin_t.py", "cascade_mask_rcnn_swin_t_3x.py"
DETECTORS = [MASK_RCNN, CASCADE, "faster_rcnn_swin_t.py", "retinanet_swin_t.py"]
NARROW = dict(
    in_channels=8, out_channels=8, feat_channels=8, conv_out_channels=8, fc_out_channels=16,
    num_classes=CLASSES, nms_pre=300, num=64, finest_scale=16,
)  # fmt: skip


def build_narrow_config(name="mask_rcnn_swin_t.py", **changes):
    """A shipped config with every width cut down. `changes` have `__` for dots."""

    def narrow(node):
        if isinstance(node, list):
            return [narrow(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "featmap_strides" in node:
            node = {**node, "finest_scale": 0}  # So that small images reach every level.
        return {k: NARROW.get(k, v) if isinstance(v, int) else narrow(v) for k, v in node.items()}

    config = load_config(name)
    config.model = narrow(config.model)
    config.model.backbone.update(
        pretrained=None, embed_dims=8, depths=(1, 2, 1, 1), num_heads=(1, 1, 2, 2)
    )
    config.merge_from_dict(
        {"model." + key.replace("__", "."): value for key, value in changes.items()}
    )
    return config


def build_with_stock_twin(name="mask_rcnn_swin_t.py", **changes):
    """Our detector and the one made of stock parts, backbone included, with the same weights."""
    config = build_narrow_config(name, **changes).model
    stock = randomize_parameters(MODELS.build(ConfigDict(build_stock_config(config))))
    with torch.no_grad():
        for key, parameter in stock.named_parameters():
            if "_reg." in key:
                parameter /= 10  # Boxes stay near their anchors.
            if "mask_head" in key and key.endswith("weight") and parameter.ndim > 1:
                # Masks then have edges, where otherwise they would be all set or all empty.
                parameter -= parameter.mean((1, 2, 3), keepdim=True)
                parameter *= 3
    ours = MODELS.build(config)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def create_instances(count, seed=0):
    """Ellipses in boxes, every other one on whole pixels, where mask targets meet exact ties."""
    random = np.random.default_rng(seed)
    sizes = 4 * 25 ** random.random((count, 2))
    corners = random.random((count, 2)) * ([WIDTH, HEIGHT] - sizes)
    boxes = np.concatenate([corners, corners + sizes], axis=1)
    boxes[::2] = boxes[::2].round()
    y, x = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    center, radius = (corners + sizes / 2).T[..., None, None], (sizes / 2).T[..., None, None]
    masks = ((x - center[0]) / radius[0]) ** 2 + ((y - center[1]) / radius[1]) ** 2 < 1
    return InstanceData(
        bboxes=torch.tensor(boxes, dtype=torch.float32),
        labels=torch.tensor(random.integers(CLASSES, size=count)),
        masks=BitmapMasks(masks.astype(np.uint8), HEIGHT, WIDTH),
    )


def create_batch(*counts, crowds=0):
    images = torch.randn(len(counts), 3, HEIGHT, WIDTH, generator=torch.Generator().manual_seed(0))
    size = (HEIGHT, WIDTH)
    meta = dict(
        img_shape=size,
        pad_shape=size,
        ori_shape=(200, 251),
        scale_factor=(WIDTH / 251, HEIGHT / 200),
    )
    samples = [
        DetDataSample(
            metainfo=meta,
            gt_instances=create_instances(count, seed),
            ignored_instances=create_instances(crowds, 99),
        )
        for seed, count in enumerate(counts)
    ]
    return images, samples


def create_items(*counts, seed=0):
    """Return a dataset's items: uint8 images of different sizes, with `counts` instances."""
    generator, items = torch.Generator().manual_seed(seed), []
    for index, sample in enumerate(with_compact_masks(create_batch(*counts)[1])):
        shape = (HEIGHT + 3 + 40 * (index % 2), WIDTH + 5)
        sample.gt_instances.masks = sample.gt_instances.masks.pad(shape)
        sample.set_metainfo(dict(img_shape=shape))
        image = torch.randint(256, (3, *shape), generator=generator, dtype=torch.uint8)
        items.append(dict(inputs=image, data_samples=sample))
    return items


def with_compact_masks(samples):
    samples = copy.deepcopy(samples)
    for truth in (sample.gt_instances for sample in samples):
        truth.masks = CompactMasks(truth.masks.masks, HEIGHT, WIDTH)
    return samples


def train_step(model, images, samples):
    """Return every loss, summed over the levels, and every gradient."""
    torch.manual_seed(0)
    model.train().zero_grad()
    loss, results = model.parse_losses(model(images, copy.deepcopy(samples), mode="loss"))
    loss.backward()
    return results | {key: p.grad for key, p in model.named_parameters() if p.requires_grad}


@contextmanager
def share_samples():
    """Make the second model's `RandomSampler`s choose the boxes that the first model sampled.

    Yields a function to call between the two steps. A box must be among stock's own candidates,
    and there must be as many as stock would draw.
    """
    recorded, assign_and_sample = [], task_modules.assign_and_sample

    def record_padded(*arguments):
        samples = assign_and_sample(*arguments)
        for boxes, is_positive, is_valid in zip(samples.boxes, *samples[-2:], strict=True):
            recorded.extend([boxes[is_positive], boxes[is_valid & ~is_positive]])
        return samples

    def record(sampler, method, assign_result, count, bboxes, **options):
        indices = method(sampler, assign_result, count, bboxes=bboxes, **options)
        recorded.append(bboxes[indices.flatten()])
        return indices

    def replay(sampler, method, assign_result, count, bboxes, **options):
        boxes, candidates = recorded.pop(0), method(sampler, assign_result, len(bboxes))
        candidates = candidates.flatten()
        assert len(boxes) == min(count, len(candidates))
        distances = torch.cdist(boxes.double().cpu(), bboxes[candidates].double().cpu(), p=1)
        rows, columns = linear_sum_assignment(distances.detach().numpy())
        assert (distances[rows, columns] < 1e-2).all()
        return candidates[columns]

    with pytest.MonkeyPatch.context() as patch:
        methods = {name: getattr(RandomSampler, name) for name in ("_sample_pos", "_sample_neg")}

        def wrap_methods(wrapper):
            for name, method in methods.items():
                patch.setattr(RandomSampler, name, partialmethod(wrapper, method))

        patch.setattr(task_modules, "assign_and_sample", record_padded)
        wrap_methods(record)
        yield lambda: wrap_methods(replay)
    assert not recorded


def compute_step_errors(ours, stock, images, samples, dtype=torch.float64, compact=True):
    """Return the relative error of every loss and gradient, with the same sampled boxes."""
    images = images.to(dtype)
    samples = [sample.to(images.device) for sample in samples]
    with share_samples() as start_replay:
        own_samples = with_compact_masks(samples) if compact else samples
        actual = train_step(ours.to(dtype), images, own_samples)
        start_replay()
        expected = train_step(stock.to(dtype), images, samples)
    assert {k: v.shape for k, v in actual.items()} == {k: v.shape for k, v in expected.items()}
    # A bias that a norm follows has no gradient but rounding noise.
    nonzero_keys = [
        key
        for key in expected
        if max(actual[key].abs().max(), expected[key].abs().max()) > 1e-12
        or actual[key].isnan().any()
    ]
    return {key: relative_error(actual[key], expected[key]) for key in nonzero_keys}
